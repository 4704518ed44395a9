"""Specs and values that several parsing tests use."""

from tests.support import example
from tests.support.columns import encoded_example, typed

DTYPES = {"int64": "int64", "float": "float32", "bytes": "string"}
FOUR = [example(a=[1, 1, 1]), encoded_example({"a": typed("int64", [])}), example(a=None), example(b=1)]
