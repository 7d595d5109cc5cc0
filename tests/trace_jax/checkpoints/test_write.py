from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from trace_jax import trees
from trace_jax.checkpoints.read import read_tree
from trace_jax.checkpoints.write import StepWriter
from trace_jax.errors import DamagedCheckpoint


def tree_at(step):
    kinds = {"half": jnp.bfloat16, "complex": np.complex64, "flags": bool, "mon été": np.float32}
    params = {
        name: np.arange(6).reshape(2, 3).astype(kind) * bool(step) for name, kind in kinds.items()
    }
    return {"params": params | {"a.b": {"c": np.full(1, step, np.uint32)}}, "step": np.array(step)}


def test_orbax_restores_the_steps_in_whatever_order_they_were_written(tmp_path):
    writer = StepWriter(tmp_path)
    for step in (1, 0, 2):
        writer.save(step, tree_at(step))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [0, 1, 2]
        for step in range(3):
            like = jax.tree.map(np.ones_like, tree_at(step))
            theirs = manager.restore(step, args=ocp.args.StandardRestore(like))
            ours = read_tree(tmp_path / str(step))
            assert trees.digest(theirs) == trees.digest(ours) == trees.digest(tree_at(step))


def test_each_step_may_have_its_own_shapes_and_containers(tmp_path):
    writer, one = StepWriter(tmp_path), np.ones(2, np.float32)
    saved = [{"a": one}, {"a": np.ones(3)}, {"a": [one]}, {"a": [2 * one]}, {1: one}, {1: 2 * one}]
    saved += [{"z/": one}, {"z/": 2 * one}, {"on a device": jnp.ones(2)}]
    for step, tree in enumerate(saved):
        writer.save(step, tree)
        assert trees.digest(read_tree(tmp_path / str(step))) == trees.digest(tree)


def test_a_flipped_bit_is_damage(tmp_path):
    incompressible = np.random.default_rng(0).integers(256, size=40_000, dtype=np.uint8)
    StepWriter(tmp_path).save(1, {"w": incompressible})
    largest = max((tmp_path / "1").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[20_000] ^= 1
    largest.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match="not the ones that were saved"):
        read_tree(tmp_path / "1")


def test_a_save_that_stops_halfway_shows_no_step_and_is_cleared_away(tmp_path, monkeypatch):
    def stop(*_):
        raise SystemExit

    writer = StepWriter(tmp_path)
    writer.save(1, tree_at(1))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ocp.StandardCheckpointHandler, "finalize", stop)
        writer.save(2, tree_at(2))
    assert (writer.steps(), len(list(tmp_path.iterdir()))) == ([1], 2)
    writer = StepWriter(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
    writer.save(2, tree_at(2))
    assert trees.digest(read_tree(tmp_path / "2")) == trees.digest(tree_at(2))


def test_runs_side_by_side_write_and_read_on_threads_of_their_own(tmp_path):
    def digests(run):
        writer = StepWriter(tmp_path / str(run))
        for step in range(3):
            writer.save(step, tree_at(run + step))
        return [trees.digest(read_tree(writer.folder / str(step))) for step in writer.steps()]

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(digests, range(4)))
    assert found == [[trees.digest(tree_at(run + step)) for step in range(3)] for run in range(4)]
