import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from trace_jax import trees
from trace_jax.checkpoints.files import DamagedCheckpoint, read_tree
from trace_jax.checkpoints.writing import StepWriter


def tree_at(step):
    kinds = {"half": jnp.bfloat16, "complex": np.complex64, "flags": bool, "mon été": np.float32}
    params = {
        name: np.arange(6).reshape(2, 3).astype(kind) * bool(step) for name, kind in kinds.items()
    }
    return {"params": params | {"a.b": {"c": np.full(1, step, np.uint32)}}, "step": np.array(step)}


def test_orbax_restores_the_steps_that_were_written_after_its_pattern(tmp_path, monkeypatch):
    writer = StepWriter(tmp_path)
    writer.save(1, tree_at(1))
    monkeypatch.setattr(writer._manager, "save", None)
    for step in (0, 2):
        writer.save(step, tree_at(step))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.all_steps() == [0, 1, 2]
        for step in range(3):
            like = jax.tree.map(np.ones_like, tree_at(step))
            theirs = manager.restore(step, args=ocp.args.StandardRestore(like))
            ours = read_tree(tmp_path / str(step))
            assert trees.digest(theirs) == trees.digest(ours) == trees.digest(tree_at(step))


def test_other_shapes_and_containers_go_through_orbax(tmp_path):
    writer, one = StepWriter(tmp_path), np.ones(2, np.float32)
    saved = [{"a": one}, {"a": np.ones(3)}, {"a": [one]}, {"a": [2 * one]}, {1: one}, {1: 2 * one}]
    saved += [{"z/": one}, {"z/": 2 * one}]
    for step, tree in enumerate(saved):
        writer.save(step, tree)
        assert trees.digest(read_tree(tmp_path / str(step))) == trees.digest(tree)


def test_a_flipped_bit_in_an_uncompressed_step_is_damage(tmp_path):
    writer = StepWriter(tmp_path)
    for step in (0, 1):
        writer.save(step, {"w": np.full(10_000, step, np.float32)})
    largest = max((tmp_path / "1").rglob("d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[20_000] ^= 1
    largest.write_bytes(content)
    with pytest.raises(DamagedCheckpoint, match="not the ones that were saved"):
        read_tree(tmp_path / "1")
