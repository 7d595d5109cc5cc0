"""How many copies of its weights a device holds, for a model that is nearly all weights."""

from benchmarks import planned


def test_explain_holds_few_copies_of_the_weights(monkeypatch):
    sizes = {"vocab_size": 64, "hidden_size": 1024, "intermediate_size": 3584}
    config = planned._LLAMA_8B | sizes | {"num_hidden_layers": 8}
    monkeypatch.setattr(planned, "_DEVICE_BYTES", 1.1e9)  # 2.5 copies, as 80 GB is at 8B
    monkeypatch.setattr("trace_jax.models.decoder.MOST_KEPT", 0)  # which any batch exceeds there
    monkeypatch.setattr(planned, "_RANK", 2)
    monkeypatch.setattr(planned, "_BATCH", 1)
    (_, weights), *programs = planned.planned(config, 8)
    copies = {work: needed / weights for work, needed in programs}
    assert max(copies.values()) < 2.5, copies
    assert sum(count < 1.5 for count in copies.values()) == 4, copies
