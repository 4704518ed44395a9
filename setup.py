"""Builds the one extension module. Everything else is declared in pyproject.toml.

TFD_BUILD_FLAGS adds compiler and linker flags, such as `-O0` or `-fsanitize=address`. Unlike CFLAGS, it
keeps Python's own flags, and comes after ours.
"""

import os
import shlex
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildFromCython(build_ext):
    """Translates and compiles afresh on every build, so that no stale C is ever used or shipped."""

    def build_extension(self, ext):
        (translated,) = cythonize([ext], build_dir=self.build_temp, force=True)
        self.force = self.compiler.force = True
        ext.sources = translated.sources
        super().build_extension(ext)


flags = shlex.split(os.environ.get("TFD_BUILD_FLAGS", ""))
core = Extension(
    "tfd._core",
    sources=["tfd/_core.pyx"],
    depends=sorted(str(path) for path in Path("tfd/_native").glob("*/*")),
    include_dirs=["tfd/_native"],
    libraries=["z"],
    extra_compile_args=[
        "-O3",
        "-g0",
        # Pairing a cursor's two words into one vector makes the parsers wait on store forwarding.
        "-fno-tree-slp-vectorize",
        # In a unit this large, GCC's budget for inlining runs out before the parsers. Clang ignores these.
        "--param=inline-unit-growth=300",
        "--param=large-function-growth=1000",
        "--param=max-inline-insns-single=600",
        "-Wno-unused-command-line-argument",
        "-Wno-unknown-warning-option",
        "-Wno-maybe-uninitialized",
        *flags,
    ],
    extra_link_args=flags,
)

setup(ext_modules=[core], cmdclass={"build_ext": BuildFromCython})
