import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_demo_reads_back_what_it_wrote_and_leaves_nothing(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py", "--records", "1001"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path), "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert "Indexed 1,001 keys" in done.stdout
    assert re.findall(r"^By (\w+): [\d.]+ µs", done.stdout, re.MULTILINE) == ["key", "position"]
    assert not list(tmp_path.iterdir())
