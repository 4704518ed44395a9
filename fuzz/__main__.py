"""python -m fuzz TARGET FOLDER [libFuzzer options]: keeps the corpus, and any finding, in FOLDER."""

import sys
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=[
        "tfd._storage",
        "tfd._formats",
        "tfd._compression",
        "tfd._index",
        "tfd.wds.tenbin",
        "tfd._features.tensors",
        "tfd._features.arrays",
        "tfd.image._jpeg",
        "tfd.video._packets",
        "tfd._util.probing",
        "tfd._util.recording",
    ]
):
    from fuzz.seeds import seeds
    from fuzz.targets import TARGETS

name, folder, *options = sys.argv[1:]
corpus = Path(folder, name)
corpus.mkdir(parents=True, exist_ok=True)
warnings.simplefilter("ignore")
for number, seed in enumerate(seeds()[name]):
    (corpus / f"seed-{number}").write_bytes(seed)
limits = ["-max_len=12000", "-timeout=60", "-malloc_limit_mb=1000000000", "-print_final_stats=1"]
atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", *limits, *options], TARGETS[name])
atheris.Fuzz()
