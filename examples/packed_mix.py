"""Mix two corpora 3:1 by tokens, in packed rows. Stop it, and resume on any number of ranks.

RANK=0 WORLD_SIZE=4 python examples/packed_mix.py 'web/*' 'code/*' state.json [STEPS]
"""

import itertools
import json
import sys
from pathlib import Path

import tfd

web, code, checkpoint = sys.argv[1], sys.argv[2], Path(sys.argv[3])
steps = int(sys.argv[4]) if len(sys.argv) > 4 else None

corpora = [tfd.pack(tfd.Dataset(shards), "tokens", length=256, eos=0) for shards in (web, code)]
ds = tfd.mix(corpora, [3, 1], resample=True, source_column="source")
loader = tfd.Loader(ds, 4, shuffle="stream", remainder="pad")  # It reads RANK and WORLD_SIZE.
if checkpoint.exists():
    loader.load_state_dict(json.loads(checkpoint.read_text()))

for batch in itertools.islice(loader, steps):
    is_token = (batch["segment_ids"] > 0) & batch["__mask__"][:, None]
    # A model would attend within each segment, at batch["positions"], and learn where is_token is true.
    print(json.dumps({"sources": batch["source"].tolist(), "tokens": batch["tokens"][is_token].tolist()}))

if loader.rank == 0:  # Every rank has the same state. A real job saves it with the model, after a barrier.
    checkpoint.write_text(json.dumps(loader.state_dict()))
