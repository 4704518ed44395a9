"""The HTML pages, as headless Chromium parses them."""

import html
import re
import shutil
import subprocess

import pytest

import tfd
from tfd.cli import main

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Debian's chromium")

NAME, VALUE = "\"'></h2><img src=x>&amp;", "</td><script>a()</script><b>"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def dom(page):
    """Return the document as the browser holds it. Text is escaped there, and elements are not."""
    options = ["--headless", "--no-sandbox", *OFFLINE, f"--user-data-dir={page.parent / 'profile'}"]
    command = ["chromium", *options, "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.mark.parametrize("command", ["stats", "show"])
def test_names_and_values_stay_text(tmp_path, command):
    with tfd.TFRecordWriter(path := str(tmp_path / "<u>.tfrecord")) as writer:
        for n in range(4):
            writer.write({NAME: VALUE, "n": n})
    assert main([command, path, "-o", str(tmp_path / "page.html")]) == 0
    page = dom(tmp_path / "page.html")
    assert not {"script", "img", "b", "u"} & set(re.findall(r"<(\w+)", page))
    assert all(html.escape(text, quote=False) in page for text in (NAME, VALUE, "<u>.tfrecord"))
    assert page.count('class="bars"') == (2 if command == "stats" else 0)
