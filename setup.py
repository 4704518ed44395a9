"""Builds the one extension module. Everything else is declared in pyproject.toml."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

core = Extension(
    "tfd._core",
    sources=["tfd/_core.pyx"],
    depends=sorted(str(path) for path in Path("tfd/_native").iterdir() if path.is_file()),
    include_dirs=["tfd/_native"],
    extra_compile_args=["-O3", "-g0"],
)

setup(ext_modules=cythonize([core], build_dir="build/cython"))
