"""Checkpoints and logs in a bucket, for which a file system in memory stands in."""

import json
import zlib

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from fsspec.implementations.memory import MemoryFileSystem

from helpers import findings
from planted_data import planted_training
from trace_analysis import read_logs
from trace_jax import TraceError, buckets, open_checkpoints
from trace_jax.checkpoints.huggingface import base_of
from trace_jax.errors import DamagedCheckpoint


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    class Bucket(MemoryFileSystem):
        protocol, cachable = "gs", False
        store, pseudo_dirs, fetches = {}, [""], []

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).removeprefix("gs://"))

        def info(self, path, **how):
            facts = super().info(path, **how)
            if facts["type"] == "file":
                facts["ETag"] = str(zlib.crc32(self.store[facts["name"]].getvalue()))
            return facts

        def find(self, path, detail=False, **how):
            names = super().find(path, **how)
            return {name: self.info(name) for name in names} if detail else names

        def get_file(self, name, path):
            self.fetches.append(name.partition("b/")[2])
            super().get_file(name, path)

        def upload(self, folder, to):
            for file in filter(lambda path: path.is_file(), folder.rglob("*")):
                self.pipe(f"{to}/{file.relative_to(folder)}", file.read_bytes())

    monkeypatch.setattr(fsspec, "filesystem", lambda scheme: Bucket())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(buckets, "_SMALL_BYTES", 4000)
    return Bucket()


def weights(step):
    return np.random.default_rng(step).standard_normal(3000, np.float32)


def save(bucket, step, seed=None):
    content = safetensors.numpy.save({"params/w": weights(step if seed is None else seed)})
    bucket.pipe(f"gs://b/run/step_{step}/w.safetensors", content)


def test_weights_are_fetched_when_they_are_read_and_the_mirror_follows_the_bucket(bucket):
    for step in (1, 2):
        save(bucket, step)
    first = open_checkpoints("gs://b/run/")
    stamps = list(map(first.stamp, first.steps))
    assert (first.steps, bucket.fetches) == ([1, 2], [])
    for _ in range(2):
        np.testing.assert_array_equal(first.load(2)["params"]["w"], weights(2))
    assert bucket.fetches == ["run/step_2/w.safetensors"]
    assert open_checkpoints("gs://b/run").stamp(2) == stamps[1]

    bucket.rm("gs://b/run/step_1", recursive=True)
    save(bucket, 2, seed=9)
    save(bucket, 3)
    later = open_checkpoints("gs://b/run")
    assert later.steps == [2, 3] and later.stamp(2) != stamps[1]
    np.testing.assert_array_equal(later.load(2)["params"]["w"], weights(9))
    save(bucket, 3, seed=8)
    with pytest.raises(TraceError, match="was replaced"):
        later.load(3)


def test_a_checkpoint_may_be_larger_than_what_is_kept(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(buckets, "_MOST_KEPT_BYTES", 1)
    (folder := tmp_path / "saved").mkdir()
    params = {"a": weights(0), "b": weights(1)}
    saver = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False))
    saver.save(folder / "step_1", {"params": params})
    np.savez(folder / "step_2.npz", **params)
    bucket.upload(folder, "gs://b/run")
    saved = open_checkpoints("gs://b/run")
    for step in (1, 2):
        np.testing.assert_equal(saved.load(step)["params"], params)
    assert len(list((tmp_path / "cache").glob("*/kept/*"))) == 1


def test_a_failed_connection_is_no_damaged_checkpoint(bucket, monkeypatch):
    def fail(*_):
        raise ConnectionError("reset by peer")

    save(bucket, 1)
    saved = open_checkpoints("gs://b/run")
    monkeypatch.setattr(type(bucket), "get_file", fail)
    with pytest.raises(TraceError, match=r"gs://b/run/step_1.*reset by peer") as raised:
        saved.load(1)
    assert not isinstance(raised.value, DamagedCheckpoint)


def test_a_bad_name_touches_nothing(bucket, tmp_path):
    bucket.pipe("gs://b/run/../../../../escaped.json", b"{}")
    for url, message in {"b/run": "a dot", "b/other": "nothing at", "me:key@b/x": "login"}.items():
        with pytest.raises(TraceError, match=message) as raised:
            open_checkpoints(f"gs://{url}")
        assert "key" not in str(raised.value)
    assert not list(tmp_path.rglob("escaped.json"))


def test_logs_are_read_without_the_weights_beside_them(bucket):
    save(bucket, 1)
    rows = "".join(f"{step},{1 / step}\n" for step in range(1, 400))
    bucket.pipe("gs://b/run/metrics.csv", f"step,loss\n{rows}".encode())
    for url in ("gs://b/run", "gs://b/run/metrics.csv"):
        assert read_logs(url).value.tolist() == [1 / step for step in range(1, 400)]
    assert bucket.fetches == ["run/metrics.csv"]


@pytest.mark.parametrize("name", ["./base", "/gone/project/base"])
def test_a_base_that_an_earlier_command_left_in_the_mirror_is_not_taken(bucket, name):
    config = {"peft_type": "LORA", "r": 1, "base_model_name_or_path": name}
    bucket.pipe("gs://b/project/run/adapter_config.json", json.dumps(config).encode())
    bucket.pipe("gs://b/project/base/config.json", b"{}")
    bucket.pipe("gs://b/project/base/model.safetensors", safetensors.numpy.save({"w": weights(0)}))
    buckets.readable_path("gs://b/project")
    adapter = buckets.readable_path("gs://b/project/run")
    with pytest.raises(TraceError, match="--base"):
        base_of(adapter)
    assert base_of(adapter, "gs://b/project/base") == adapter.with_name("base")


def test_adapters_in_a_bucket_are_explained_as_those_on_the_disk(bucket, tmp_path, cli, undrawn):
    how = {"examples": 100, "teachers": 10, "decoys": 0, "base_steps": 20, "max_steps": 40}
    planted = planted_training(tmp_path / "own", lora=True, save_steps=10, **how)
    bucket.upload(tmp_path / "own", "gs://b")
    found = []
    for number, root in enumerate((tmp_path / "own", "gs://b")):
        out = tmp_path / f"run{number}"
        flags = f"--checkpoints={root}/trained --base={root}/base --skill={planted.skill}"
        assert cli("run", *flags.split(), "--signals=skills", f"--out={out}")[0] == 0
        flags = f"--data={planted.data} --between=0,40 --minutes=0 --data_checkpoints=1"
        assert cli("explain", out, *flags.split())[0] == 0
        found.append([findings(out)[name] for name in ("parts", "examples")])
    assert found[0] == found[1] and all(found[0])
    assert "trained/checkpoint-20/optimizer.pt" in bucket.fetches
    assert json.loads((out / "run.json").read_text())["config"]["checkpoints"] == "gs://b/trained"
    assert cli("logs", "gs://b/trained", f"--out={tmp_path / 'logs'}")[0] == 0
