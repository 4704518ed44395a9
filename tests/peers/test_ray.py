"""`to_ray()` and `--ray`, on a real Ray instance.

One test runs this file again, cut off from the network. Only there is `TestOnRay` collected, so that its
tests share one instance however many processes pytest has.
"""

import dataclasses
import importlib.util
import json
import os
import signal
import socket
import threading
from pathlib import Path

import numpy as np
import pytest

import tfd
from benchmarks.harness import loopback
from tests import support
from tests.support import tar as tar_support
from tests.support.flat_tfds import make
from tests.support.servers import Server
from tfd._index.config import IndexConfig
from tfd._inputs.resolve import resolve
from tfd._ray import Cluster, _convert
from tfd._read.scan.ray_data import _blocks
from tfd._storage.local import local
from tfd._tools.convert.archive import Job
from tfd._util.progress import Progress
from tfd.cli import main
from tfd.pb2 import SequenceExample

INSIDE = "TFD_TEST_ON_RAY" in os.environ
KEY = {"key": tfd.FixedLenFeature((), "string")}


@pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is not installed")
def test_on_one_ray_instance(tmp_path):
    words = ["-m", "pytest", f"{__file__}::TestOnRay", "-q", "-pno:cacheprovider", f"--basetemp={tmp_path}/t"]
    outside = os.readlink("/proc/self/ns/net") if os.path.exists("/proc/self/ns/net") else "unknown"
    settings = {"TFD_TEST_ON_RAY": outside, "PYTEST_ADDOPTS": ""}
    print(output := loopback.run_python(*words, "--show-capture=no", timeout=240, env=settings))
    assert " passed" in output


def test_only_to_ray_imports_ray(tmp_path):
    support.write_shards(tmp_path)
    code = """
        import sys, tfd, tfd._ray
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        tfd.read_tfrecords(sys.argv[1], features=tfd.infer_features(sys.argv[1])).to_ray()
    """
    assert "pip install 'ray[data]>=" in support.run_python(code, tmp_path, check=False).stderr


@pytest.mark.parametrize("command", ["prebuild", "convert"])
def test_a_path_is_not_taken_for_an_address(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, "--ray", "a.tar", "b.tar"])
    assert "put --ray last" in capsys.readouterr().err


def test_blocks_are_bounded_and_in_one_chunk(tmp_path):
    support.write_shards(tmp_path, records=500)
    scan = tfd.read_tfrecords(tmp_path, features=KEY, batch_size=10, file_path_column=None)
    blocks = list(_blocks(scan._tasks(1)[0], scan._schema(), 2000))
    assert len(blocks) > 3 and sum(map(len, blocks)) == 1500
    assert all(block.nbytes < 2500 and block["key"].num_chunks == 1 for block in blocks)


def test_a_node_that_does_not_share_the_output_folder_deletes_nothing(tmp_path):
    tar_support.write_tar(source := tmp_path / "a.tar", "a.txt")
    with pytest.raises(tfd.InputError, match="does not share"):
        _convert(Job(local(source), local(tmp_path / "a.tfrecord"), delete=True), str(tmp_path / "unseen"))
    assert list(tmp_path.iterdir()) == [source]


def rows(dataset):
    return [
        row for t in dataset.iter_batches(batch_size=None, batch_format="pyarrow") for row in t.to_pylist()
    ]


def local_rows(scan):
    return scan.to_arrow().read_all().to_pylist()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.tfrecord")}


@pytest.fixture(scope="module")
def address():
    with loopback.local_ray(cpus=2) as started:
        yield started.address_info["gcs_address"]


@pytest.mark.usefixtures("address")
class TestOnRay:
    __test__ = INSIDE

    def test_there_is_no_route_out(self):
        if not loopback.namespace():
            pytest.skip("network namespaces are not allowed")
        assert Path("/proc/net/route").read_text().splitlines()[1:] == []
        assert os.readlink("/proc/self/ns/net") != os.environ["TFD_TEST_ON_RAY"]

    def test_stats_equal_those_of_one_machine(self, tmp_path, capfd):
        with tfd.ShardedWriter(tmp_path / "data") as writer:
            for n in range(100):
                writer.write({"key": f"k{n % 90}", "x": n})
        assert main(["stats", str(tmp_path), "--json", "--ray"]) == 0
        found, expected = json.loads(capfd.readouterr().out), tfd.stats(tmp_path)
        assert (found["records"], found["duplicate_keys"], found["sorted_by"]) == (100, 10, ["x"])
        for name in "mean", "std", "quantiles":
            assert found["features"]["x"][name] == pytest.approx(expected["features"]["x"][name])

    def test_tfrecords_give_the_rows_and_schema_of_arrow(self, tmp_path):
        support.write_shards(tmp_path, shards=6, records=50)
        scan = tfd.read_tfrecords(tmp_path, features=tfd.infer_features(tmp_path), batch_size=16)
        dataset = scan.to_ray()
        assert dataset.schema(fetch_if_missing=False).base_schema == scan.to_arrow().schema
        assert sorted(dataset.input_files()) == scan.list_shards()[0].paths
        assert rows(dataset) == local_rows(scan)
        assert rows(dataset.limit(7)) == local_rows(scan)[:7]
        assert [len(scan._tasks(n)) for n in (1, 3, 6, 99)] == [1, 3, 6, 6]
        assert scan.to_ray(override_num_blocks=3).materialize().num_blocks() == 3

    def test_feature_lists_are_found_on_the_workers(self, tmp_path):
        record = SequenceExample()
        record.feature_lists.feature_list["steps"].feature.add().int64_list.value.extend([1, 2])
        support.write_records(path := tmp_path / "a.tfrecord", [record.SerializeToString()])
        scan = tfd.read_tfrecords(path, features={"steps": tfd.VarLenFeature("int64")}, file_path_column=None)
        assert rows(scan.to_ray()) == [{"steps": [[1, 2]]}]

    def test_nulls(self, tmp_path):
        with tfd.TFRecordWriter(path := tmp_path / "a.tfrecord") as writer:
            writer.write_batch({"key": ["a", None]}, on_null="omit")
        scan = tfd.read_tfrecords(path, features=KEY, file_path_column=None, arrow_nulls=True)
        assert rows(scan.to_ray()) == [{"key": b"a"}, {"key": None}]

    def test_damage_is_met_only_by_a_task(self, tmp_path):
        support.write_keyed(path := tmp_path / "a.tfrecord", ["a", "b"])
        support.flip(path, 14)
        dataset = tfd.read_tfrecords(path, features=KEY).to_ray()
        with pytest.raises(tfd.CorruptDataError, match="a.tfrecord, offset 0"):
            dataset.materialize()
        assert len(rows(tfd.read_tfrecords(path, features=KEY, on_corrupt="skip").to_ray())) == 1

    def test_tfds(self, tmp_path):
        folder = make(tmp_path / "toy")
        scan = tfd.read_tfds(folder, split="train[2:]+test", examples_per_shard=4)
        assert rows(scan.to_ray(override_num_blocks=3)) == local_rows(scan)
        assert rows(tfd.read_tfds(make(tmp_path / "empty", train=[0])).to_ray()) == []
        dataset = scan.to_ray()
        for path in folder.glob("*.tfrecord-*"):
            path.unlink()
        assert dataset.count() == 22

    def test_an_episode_is_a_row(self, samples):
        videos = {"front": "steps/observation/image_0"}
        scan = tfd.read_tfds(samples / "tfds/bridge_dataset/1.0.0", features=["steps/action"], videos=videos)
        found = rows(scan.to_ray(override_num_blocks=2))
        assert found == local_rows(scan) and len(found) == scan.num_examples

    def test_a_read_config_is_followed_on_the_workers(self, tmp_path):
        tfds = pytest.importorskip("tensorflow_datasets")
        pytest.importorskip("tensorflow")
        folder, config = make(tmp_path / "toy", train=[4, 3]), tfds.ReadConfig(add_tfds_id=True)
        tfds.features.FeaturesDict({"id": np.int64}).save_config(folder)
        scan = tfd.read_tfds(folder, read_config=config, examples_per_shard=4)
        found = rows(scan.to_ray(concurrency=1))
        assert found == local_rows(scan) and [row["id"] for row in found] == list(range(7))
        assert found[5]["tfds_id"] == b"toy-train.tfrecord-00001-of-00002__1"

    def test_urls_and_their_options_reach_the_workers(self, tmp_path):
        options = {"headers": {"X-Token": "sesame"}}
        flags = ["--storage-options", json.dumps(options)]
        paths, _ = support.write_shards(tmp_path)
        tar_support.write_tar(tmp_path / "a.tar", "a.txt")
        with Server({path.name: path.read_bytes() for path in tmp_path.iterdir()}, writable=True) as server:
            urls = [server.url(path.name) for path in paths]
            scan = tfd.read_tfrecords(urls, features=KEY, storage_options=options)
            assert rows(scan.to_ray()) == local_rows(scan)
            made = []
            for how in (["--ray"], []):
                before = dict(server.files)
                assert main(["prebuild", *urls, "--force", *flags, *how]) == 0
                assert main(["convert", server.url("a.tar"), "-o", server.url("out"), *flags, *how]) == 0
                made.append({name: data for name, data in server.files.items() if name not in before})
                server.files = before
        assert made[0] == made[1] and {"out/a.tfrecord", "s-000_unified_tot3.index"} <= set(made[0])
        assert {request.headers.get("x-token") for request in server.requests} == {"sesame"}

    def test_a_handed_over_scan_keeps_its_shards_and_must_pickle(self, tmp_path):
        scan = tfd.read_tfds(make(tmp_path / "toy"))
        handed = dataclasses.replace(scan, _handover="a fake, which spares the import of TensorFlow")
        assert [task.rows for task in handed._tasks(9)] == [None]
        with pytest.raises(tfd.InputError, match="does not pickle"):
            dataclasses.replace(scan, _handover=threading.Lock()).to_ray()

    @pytest.mark.parametrize("kind", ["tfrecord", "tar", "tar.gz"])
    def test_prebuild_gives_the_same_bytes(self, tmp_path, kind, log):
        (data := tmp_path / "data").mkdir()
        if kind == "tfrecord":
            support.write_shards(data, shards=7)
        else:
            tar_support.write_tars(data, shards=7, suffix=f".{kind}")
        index = tmp_path / "index"
        assert main(["prebuild", str(data), "--index-file", str(index), "--ray"]) == 0
        assert log("scanning") == []
        on_ray = index.read_bytes()
        assert main(["prebuild", str(data), "--index-file", str(index), "--force"]) == 0
        assert len(log("scanning")) == 7 and index.read_bytes() == on_ray

    def test_prebuild_takes_a_tfds_directory_and_reports_damage(self, tmp_path, log, capsys):
        assert main(["prebuild", str(make(tmp_path / "toy")), "--ray"]) == 0
        assert log("scanning") == []
        support.write_keyed(path := tmp_path / "a.tfrecord", ["a", "b"])
        support.cut(path, 3)
        assert main(["prebuild", str(path), "--ray"]) == 1
        error = capsys.readouterr().err
        assert "a.tfrecord, offset" in error and "Traceback" not in error

    def test_results_in_flight_are_bounded_and_progress_adds_up(self, tmp_path, monkeypatch):
        support.write_shards(tmp_path, shards=9)
        config, added, begun = IndexConfig.of(resolve(tmp_path)), [], []
        with Cluster(limit=3) as cluster, Progress("", None) as progress:
            remote = cluster._task.remote
            monkeypatch.setattr(cluster._task, "remote", lambda *a: begun.append(a) or remote(*a))
            monkeypatch.setattr(progress, "add", added.append)
            seen = [len(begun) for _ in cluster.scan(config, list(config.paths), progress)]
        assert seen == [3, 4, 5, 6, 7, 8, 9, 9, 9]
        assert sum(added) == sum(path.stat().size for path in config.paths)

    def test_convert_by_address_gives_the_same_bytes(self, tmp_path, address):
        (data := tmp_path / "data").mkdir()
        tar_support.write_tars(data, shards=5)
        (data / "cut.tar").write_bytes(tar_support.member("a.txt", bytes(2000))[:1000])
        assert main(["convert", str(data), "-o", str(tmp_path / "here"), "-w", "1"]) == 1
        code = "import sys, tfd.cli; sys.exit(tfd.cli.main())"
        words = ["convert", data, "-o", tmp_path / "ray", "--delete", "--ray", address]
        done = support.run_python(code, *words, check=False)
        assert done.returncode == 1 and "Done: 5/6" in done.stdout, done.stderr
        assert "cut.tar" in done.stderr and "Traceback" not in done.stderr
        assert contents(tmp_path / "ray") == contents(tmp_path / "here")
        assert os.listdir(data) == ["cut.tar"] and not list((tmp_path / "ray").glob("*.tfd-tmp"))

    def test_a_killed_task_is_run_again(self, tmp_path, monkeypatch):
        tar_support.write_tars(tmp_path, shards=3)
        killed = str(tmp_path / "killed")

        def dying(job, marker):
            from tfd import _ray as ray
            from tfd._tools.convert.archive import convert_archive

            def die_once(size):
                try:
                    open(killed, "x").close()
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

            return ray._convert(job, marker) if os.path.exists(killed) else convert_archive(job, die_once)

        monkeypatch.setattr("tfd._ray._convert", dying)
        assert main(["convert", str(tmp_path), "-o", str(tmp_path / "ray"), "--ray"]) == 0
        assert main(["convert", str(tmp_path), "-o", str(tmp_path / "here"), "-w", "1"]) == 0
        assert os.path.exists(killed) and len(contents(tmp_path / "ray")) == 3
        assert contents(tmp_path / "ray") == contents(tmp_path / "here")

    def test_a_dead_address_fails_at_once(self, tmp_path, monkeypatch, capsys):
        support.write_shards(tmp_path)
        monkeypatch.setattr("ray.is_initialized", bool)
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            assert main(["prebuild", str(tmp_path), "--ray", f"127.0.0.1:{deaf.getsockname()[1]}"]) == 1
        assert "No Ray cluster answers" in capsys.readouterr().err
