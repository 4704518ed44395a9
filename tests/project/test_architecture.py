"""Imports follow the layers, and the API reference lists exactly what is public."""

import ast
import re
from pathlib import Path

import pytest

import tfd

ROOT = Path(__file__).parents[2]


def layers():
    """{name in tfd/: its height}, from the table in the architecture page."""
    section = (
        (ROOT / "docs/internals/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    )
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")][2:]
    return {name: -depth for depth, row in enumerate(rows) for name in re.findall(r"`(\w+)[^`]*`", row)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    heights, upward = layers(), []
    for path in (ROOT / "tfd").rglob("*.py"):
        own = path.relative_to(ROOT / "tfd").parts[0].removesuffix(".py")
        if own in ("__init__", "__main__"):
            continue
        for name in imported(path):
            package, other, *_ = [*name.split("."), "__init__"]
            # The package's own names are the top of all, which only the command may use.
            if package == "tfd" and heights.get(other, 0) > heights[own]:
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert upward == []


@pytest.mark.parametrize("name", tfd.__all__)
def test_each_public_name_loads_and_is_in_the_reference(name):
    assert getattr(tfd, name) is not None
    assert re.search(rf"`(tfd\.)?{name}\b", (ROOT / "docs/reference/api.md").read_text())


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
