"""Save a copy of a training set without the samples whose FEATURE also occurs in the test set.

python examples/drop_leaks.py train/ test/ FEATURE clean/train
"""

import sys

import tfd

train_files, test_files, feature, output = sys.argv[1:]
train = tfd.Dataset(train_files)
found = tfd.diff(test_files, train, by="content", features=[feature])
train.select(found.positions["added"]).write(output)  # "added" is what only the second dataset has.
print(f"Kept {found.added} samples and dropped {found.same}")
