"""Benchmarks of tfd against its peers. `python -m benchmarks --help` says how to run them."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Set here, ahead of any peer's import, in the first process and in every fresh one.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    LITDATA_CHECK_UPDATES="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    NO_GCE_CHECK="true",
    RAY_USAGE_STATS_ENABLED="0",
    TFDS_DISABLE_GCS="1",
    TF_CPP_MIN_LOG_LEVEL="3",
)
