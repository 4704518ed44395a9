"""Imports follow the layers, the API reference lists exactly what is public, and errors match the extras."""

import ast
import functools
import re
import shlex
from pathlib import Path

import pytest

import tfd
from tfd._storage.remote.stores import _PACKAGES
from tfd._util.imports import install_command

ROOT = Path(__file__).parents[2]


@functools.cache
def layers():
    """{name in tfd/: its height}, from the table in the architecture page."""
    section = (
        (ROOT / "docs/internals/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    )
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")][2:]
    return {name: -depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)[^`]*`", row)}


def imported(source):
    """What a module imports. Any string that names a module of tfd counts, since `import_late` may get it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and (found := re.fullmatch(r"tfd\.(\w+)[\w.]*", str(node.value))):
            yield from [found[0]] if found[1] in layers() else []


def test_imports_by_string_are_seen():
    source = (
        """import_late("tfd._ray"); sys.modules["tfd.wds"]; load(f"tfd.cli.{name}"); say("tfd.Dataset")"""
    )
    assert sorted(imported(source)) == ["tfd._ray", "tfd.cli.", "tfd.wds"]


def test_imports_point_down():
    heights, upward = layers(), []
    for path in (ROOT / "tfd").rglob("*.py"):
        own = path.relative_to(ROOT / "tfd").parts[0].removesuffix(".py")
        if own in ("__init__", "__main__"):
            continue
        for name in imported(path.read_text()):
            package, other, *_ = [*name.split("."), "__init__"]
            # The package's own names are the top of all, which only the command may use.
            if package == "tfd" and heights.get(other, 0) > heights[own]:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []


def test_the_reference_has_each_public_name_and_module():
    assert all(getattr(tfd, name) is not None for name in tfd.__all__)
    packages = [ROOT / "tfd" / name for name in tfd._PUBLIC_MODULES]
    submodules = [
        f"{path.parent.name}.{path.stem}" for folder in packages for path in folder.glob("[!_]*.py")
    ]
    listed = re.findall(r"(?m)^::: tfd\.(.*)", (ROOT / "docs/reference/api.md").read_text())
    assert sorted(listed) == sorted([*tfd.__all__, *tfd._PUBLIC_MODULES, "jax", "torch", *submodules])


def extras():
    """{extra: its requirements, without markers}"""
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = project["optional-dependencies"]
    return {extra: [spec.partition(";")[0] for spec in specs] for extra, specs in listed.items()}


def test_all_holds_every_extra_but_the_frameworks():
    others = extras().keys() - {"all", "jax", "ray", "tensorflow", "torch"}
    assert extras()["all"] == [f"tfd[{','.join(sorted(others))}]"]


def test_errors_install_what_the_extras_do():
    specs = {spec for extra, specs in extras().items() if extra != "all" for spec in specs}
    assert all(">=" in spec for spec in specs)
    named = set(_PACKAGES.values())
    calls = r'(?:require_extra\("[^"]+", |_cached_extra\(|install_command\()["\']([^"\']+)'
    for path in (ROOT / "tfd").rglob("*.py"):
        named.update(" ".join(re.findall(calls, path.read_text())).split())
    assert {"pillow", "ray[data]"} <= named
    assert set(shlex.split(install_command(" ".join({"fsspec", *named})))[2:]) <= specs


def test_nothing_else_looks_public():
    modules = {path.stem for path in (ROOT / "tfd").iterdir()}
    assert {name for name in dir(tfd) if not name.startswith("_")} - modules <= set(tfd.__all__)
    with pytest.raises(AttributeError):
        _ = tfd.no_such_name


def test_the_docs_link_to_pages_and_headings_that_exist():
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
                slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"
