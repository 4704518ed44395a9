"""The benchmarks run and report correctly. No test here judges a time."""

import re
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
import s3fs

from benchmarks import ROOT, compared, report
from benchmarks.harness import results
from benchmarks.harness.rows import Row
from benchmarks.harness.server import Traffic, serving
from benchmarks.harness.suite import Mismatch, load_suite, suite_names
from benchmarks.harness.timing import Lookup, alternate, check_lookups


def run(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")


def test_every_measure_gives_rows(tmp_path):
    done = run("--smoke", "--data", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    for suite, measure in ((s, m) for s in suite_names() for m in load_suite(s).measures):
        rows = rf"^{suite} {measure} \(.*\)\n  \S"
        cannot_evict = rf"^{suite} {measure}: skipped: .*(page cache|this system lacks|too slow to start)"
        assert re.search(f"{rows}|{cannot_evict}", done.stdout, re.MULTILINE), done.stdout


def test_a_measure_runs_in_a_process_of_its_own(tmp_path):
    done = run("training", "--only", "resume", "--scale", "0.001", "--data", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.fullmatch(r"training resume \(.*\)\n  first batch .*\n", done.stdout)


def test_comparing_checkouts_gives_a_ratio_for_every_case(tmp_path):
    command = [sys.executable, "-m", "benchmarks.compare", ROOT, "--smoke", "--data", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\S+) .* \d+\.\d\d  \(", done.stdout, re.MULTILINE) == list(compared.CASES)


def test_the_server_speaks_s3_and_http_and_counts(tmp_path):
    path, content = tmp_path / "bucket" / "train" / "a.bin", bytes(range(251)) * 10_000
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    with serving(tmp_path, latency=0) as server:
        s3 = s3fs.S3FileSystem(**server.storage_options("s3"), use_listings_cache=False)
        assert s3.ls("bucket") == ["bucket/train"]
        (listed,) = s3.ls("bucket/train", detail=True)
        assert (listed["size"], listed["ETag"]) == (len(content), s3.info("bucket/train/a.bin")["ETag"])
        assert s3.cat_file(server.url(path, "s3"), start=5, end=2_000_000) == content[5:2_000_000]

        def get(**headers):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(urllib.request.Request(server.url(path), headers=headers)) as response:
                return response.read()

        before = server.traffic()
        assert (get(), get(Range="bytes=-7")) == (content, content[-7:])
        assert server.traffic() - before == Traffic(2, len(content) + 7)
        with pytest.raises(urllib.error.HTTPError, match="412"):
            get(**{"If-Match": '"another"'})


def test_the_page_shows_the_saved_results(tmp_path):
    (page := tmp_path / "page.md").write_bytes(report.PAGE.read_bytes())
    report.rewrite(page)
    assert page.read_bytes() == report.PAGE.read_bytes()


@pytest.mark.parametrize(
    "arguments", [["nope"], ["--only", "nope"], ["--save", "--scale", "0.5"], ["--save", "--smoke"]]
)
def test_wrong_usage_runs_nothing(arguments):
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("ours, theirs", [(str, lambda p: str(p % 3)), ({}.get, {}.get)])
def test_sides_that_differ_or_find_nothing_are_refused(ours, theirs):
    with pytest.raises(Mismatch):
        check_lookups({"ours": Lookup(ours), "theirs": Lookup(theirs)}, range(5))


def test_sides_take_turns_and_the_warm_up_is_not_counted():
    values = iter([100, 100, 1, 10, 20, 2, 9, 90])
    assert alternate({"a": values.__next__, "b": values.__next__}, rounds=3) == {"a": 2, "b": 20}


@pytest.mark.parametrize(
    "row, cells",
    [
        (Row("", "s", 1e-6, "p", 12e-6, min_ratio=10), ("1.00 µs", "p: 12.0 µs", "12.0×", "≥ 10×", "met")),
        (Row("", "/s", 1e6, "p", 5e5, min_ratio=3), ("1.00 M/s", "p: 500 k/s", "2.00×", "≥ 3×", "missed")),
        (Row("", "s", 4, "p", 2, max_factor=1.5), ("4.00 s", "p: 2.00 s", "2.00×", "≤ 1.5×", "missed")),
        (Row("", "B", 0, "p", 9e7, max_value=2e6), ("0 B", "p: 90.0 MB", "", "≤ 2.00 MB", "met")),
        (Row("", "", 640, "p", 16), ("640", "p: 16.0", "40.0×", "", "")),
        (Row("", "B", 3e6, max_value=2e6), ("3.00 MB", "", "", "≤ 2.00 MB", "missed")),
    ],
)
def test_targets(row, cells):
    assert row.cells()[1:] == cells


def test_saving_one_measure_keeps_the_others_and_the_prose(tmp_path):
    def result(label, machine="this machine"):
        return results.Result(
            [Row(label, "s", 1.0, "tf.data", 2.0), Row("own a", "s", 1.0, "`ds[i]`", 2.0)],
            machine,
            {"tfd": "1"},
        )

    saved, page = tmp_path / "suite.json", tmp_path / "page.md"
    setup = "<!-- begin setup --><!-- end setup -->"
    page.write_text("before\n<!-- begin suite -->\nstale\n<!-- end suite -->\nafter\n" + setup)
    results.save(saved, {"a": result("old a"), "b": result("old b")}, ["a", "b"])
    results.save(saved, {"a": result("new a", "another machine")}, ["a", "b"])
    report.rewrite(page, tmp_path)
    text = page.read_text(encoding="utf-8")
    assert re.findall(r"before|stale|\w+ [ab]\b|after", text) == ["before", "new a", "old b", "after"]
    assert "Measured on another machine. `b`: on this machine. tfd 1." in text
    report.rewrite(page, tmp_path)
    assert page.read_text(encoding="utf-8") == text
