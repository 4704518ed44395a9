"""The kernel's parts share one namespace, so only this test keeps them in layers."""

import re

from tests.support import ROOT

PARTS = re.findall(r'^include "(.*)"', (ROOT / "tfd/_core.pyx").read_text(), re.MULTILINE)
COMMENT_OR_STRING = re.compile(r'""".*?"""|"[^"\n]*"|#[^\n]*', re.DOTALL)
NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*")


def code_of(part):
    return COMMENT_OR_STRING.sub("", (ROOT / "tfd" / part).read_text())


def defined(code):
    """The module-level names, with the members of enums and the declarations in extern blocks."""
    names = set()
    for head, block in re.findall(r"^(\w.*)\n((?:(?: .*)?\n)*)", code, re.MULTILINE):
        lines = [head]
        if head.startswith(("cdef enum", "cdef extern")):
            lines += re.findall(r"^    (\w.*)", block, re.MULTILINE)
        for line in lines:
            names.update(NAME.findall(re.split(r"[(=]|:$", line)[0])[-1:])
            names.update(re.findall(r", (\w+) = ", line))
    return names - {"enum", "nogil"}


def test_every_part_is_included_once():
    found = [path.relative_to(ROOT / "tfd").as_posix() for path in (ROOT / "tfd/_native").rglob("*.pyx")]
    assert sorted(PARTS) == sorted(found)


def test_every_file_is_in_a_topic_folder_where_the_build_looks():
    native = ROOT / "tfd/_native"
    assert {path for path in native.rglob("*") if path.is_file()} == set(native.glob("*/*"))


def test_no_part_uses_a_later_one():
    later, uses = {}, []
    for part in reversed(PARTS):
        code = code_of(part)
        uses += [f"{part} uses {name} of {later[name]}" for name in later.keys() & set(NAME.findall(code))]
        later.update(dict.fromkeys(defined(code), part))
    assert {"Span", "load64", "KIND_BYTES", "FLOAT32", "IndexFault", "Records", "permute"} <= later.keys()
    assert sorted(uses) == []
