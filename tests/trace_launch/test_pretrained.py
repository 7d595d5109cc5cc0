import functools
import hashlib
import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading

import huggingface_hub
import numpy as np
import pytest
import scipy.sparse.linalg
import torch
import transformers

from helpers import curve, read_rows
from torch_models import TEXT, next_token_loss, save_tokenizer, tiny
from trace_analysis.store.folder import RunFolder

SMALL = {"vocab_size": 280, "hidden_size": 4, "num_attention_heads": 1, "intermediate_size": 4}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A Trainer's folder with the corpus in it, and the network as it ended."""
    folder, network = tmp_path_factory.mktemp("trainer"), tiny("gpt_neox", **SMALL)
    tokenizer = save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    rows = [tokenizer(text).input_ids[:8] for text in TEXT]
    how = {"max_steps": 3, "save_steps": 1, "lr_scheduler_type": "constant", "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, learning_rate=0.05, report_to=[], **how)
    data = [{"input_ids": row, "labels": row} for row in rows]
    trainer = transformers.Trainer(
        network, arguments, train_dataset=data, processing_class=tokenizer
    )
    trainer.train()
    trainer.save_model()
    records = [{"text": text, "split": split} for text in TEXT for split in ("train", "val")]
    (folder / "text.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder, network.eval()


def loss_on(network, split):
    rows = [
        np.append(x[w > 0], y[w > 0][-1])[None]
        for x, y, w in zip(split.inputs, split.targets, split.weights, strict=True)
    ]
    losses = [next_token_loss(network(torch.tensor(r[:, :-1])).logits, r.astype(int)) for r in rows]
    return (
        sum(loss * (r.size - 1) for loss, r in zip(losses, rows, strict=True)) / split.weights.sum()
    )


def test_a_trainers_folder_needs_one_command(trained, cli, tmp_path, undrawn):
    folder, network = trained
    command = "run", f"--checkpoints={folder}", f"--corpus={folder}/text.jsonl", f"--out={tmp_path}"
    status, _, said = cli(*command, "--signals=performance,sharpness", "--window=12")
    assert (status, said.count("warning"), "--base=FOLDER" in said) == (0, 1, True)
    assert "roughly" in said
    splits = RunFolder(tmp_path).task().splits
    assert list(curve(tmp_path)) == [1, 2, 3]
    assert curve(tmp_path)[3] == pytest.approx(loss_on(network, splits["val"]).item(), rel=1e-5)

    # Adam's sharpness, from PyTorch's products and the optimiser as the Trainer itself groups it.
    groups = transformers.Trainer(
        network, transformers.TrainingArguments(tmp_path)
    ).create_optimizer()
    groups.load_state_dict(torch.load(folder / "checkpoint-3" / "optimizer.pt"))
    weights = list(network.parameters())
    moment = torch.cat([groups.state[x]["exp_avg_sq"].ravel() for x in weights]) / (1 - 0.999**3)
    scale, sizes = (moment > 0) * (moment.sqrt() + 1e-8) ** -0.5, [x.numel() for x in weights]
    gradient = torch.autograd.grad(loss_on(network, splits["train"]), weights, create_graph=True)

    def product(vector):
        parts = (scale * torch.tensor(vector.ravel(), dtype=scale.dtype)).split(sizes)
        along = [part.view_as(x) for part, x in zip(parts, weights, strict=True)]
        moved = torch.autograd.grad(gradient, weights, along, retain_graph=True)
        return (scale * torch.cat([x.ravel() for x in moved])).numpy()

    operator = scipy.sparse.linalg.LinearOperator((len(scale),) * 2, product, dtype=float)
    (highest,), _ = scipy.sparse.linalg.eigsh(operator, 1, which="LA", tol=1e-4)
    (row,) = read_rows(tmp_path, metric="preconditioned", step="3")
    # The Trainer saw only the first 8 tokens of each text, so some weights have no moment.
    assert (float(row["value"]), row["note"]) == (pytest.approx(highest, rel=2e-3), "")
    assert curve(tmp_path, metric="threshold")[3] == pytest.approx(38 / 0.05)
    assert cli("replay", tmp_path)[0] == 0


def test_mistakes_are_named(trained, cli, tmp_path):
    folder, _ = trained
    tiny("gpt2").save_pretrained(tmp_path / "bare")
    np.save(tmp_path / "ids.npy", np.arange(400).reshape(10, 40) % 61)
    text, bare = f"--corpus={folder}/text.jsonl", f"--checkpoints={tmp_path}/bare"
    for words, message in {
        (bare,): "--corpus=FILE",
        (bare, text): "has no tokenizer.json",
        (bare, text, f"--tokenizer={folder}"): "the model reads 0 to 60",
        (bare, text, "--max_words=9"): "--max_words would be ignored",
        (bare, f"--corpus={tmp_path}/ids.npy"): "39 tokens, and the model is for 32",
        (bare, f"--corpus={tmp_path}/ids.npy", "--revisions=step1"): "Only a hub model",
    }.items():
        status, _, said = cli("run", *words, f"--out={tmp_path}/run")
        assert (status, message in said) == (2, True), said
    assert not (tmp_path / "run").exists()


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    """The hub's own client, on a server whose revision `stepN` is the Trainer's checkpoint N."""
    refused, fetched = set(), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            *_, revision, name = self.path.split("/")
            revision = revision.lstrip("0") if len(revision) == 40 else revision[4:]
            file = trained[0] / f"checkpoint-{revision}" / name
            content = file.read_bytes() if file.is_file() else b""
            if name == "special_tokens_map.json" and not content:  # as a mirror answers
                return self.send_error(404)
            self.send_response(403 if revision in refused else 200 if content else 404)
            for header, value in {
                "X-Repo-Commit": revision.zfill(40),
                "ETag": hashlib.sha256(content).hexdigest(),
                "Content-Length": len(content),
                **({} if content else {"X-Error-Code": "EntryNotFound"}),
            }.items():
                self.send_header(header, value)
            self.end_headers()
            if self.command == "GET":
                fetched.extend([revision] * name.endswith("safetensors"))
                assert not list(tmp_path.rglob("*.safetensors")), "two revisions are on the disk"
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=f"http://127.0.0.1:{server.server_port}"
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
        yield refused, fetched
        server.shutdown()


def test_revisions_come_one_at_a_time_and_a_failure_loses_nothing(
    trained, hub, cli, tmp_path, undrawn
):
    (folder, network), (refused, fetched), out = trained, hub, tmp_path / "run"
    command = "run", "--checkpoints=hf://org/name", "--revisions=step1,step2,step3=30"
    command += (
        f"--corpus={folder}/text.jsonl",
        "--signals=performance",
        "--window=12",
        f"--out={out}",
    )
    refused.add("2")
    status, _, said = cli(*command)
    assert (status, "hf://org/name at revision step2 cannot be fetched" in said) == (2, True)
    refused.clear()
    fetched.clear()
    assert cli(*command)[0] == 0
    assert (list(curve(out)), "1" in fetched) == ([1, 2, 30], False)
    expected = loss_on(network, RunFolder(out).task().splits["val"]).item()
    assert curve(out)[30] == pytest.approx(expected, rel=1e-5)


_SPREAD = """
import json, os, sys
import jax, numpy as np, trace_jax
from helpers import task_of
from trace_analysis.replay import meter
from trace_analysis.selection import select
from trace_analysis.signals.study import Study

model = trace_jax.from_pretrained(sys.argv[1])
variables, ids = model.init(None), np.random.default_rng(0).integers(64, size=(4, 9))
study = Study(model, task_of(ids[:, :-1], ids[:, 1:]), model.state_dict.like)
settings = {"k": 2, "few_vectors": 2, "trace_samples": 2, "max_iterations": 40}
settings = {f"curvature.{name}": value for name, value in settings.items()}
(signal,) = select(study.task, sys.argv[2:], settings).signals
put, shares = jax.device_put, []

def noting(tree, where):
    placed = put(tree, where)
    shares.extend(x.addressable_shards[0].data.size / x.size for x in jax.tree.leaves(placed))
    return placed

one = meter.Meter(signal, study, variables, chunk=1)

def measured():
    one._runner._programs.clear()  # the trace is kept, which saves time
    shares.clear()
    (result,) = one.results([variables])
    return one.planned_bytes, max(shares), {"/".join(row[:4]): row[4:] for row in result.rows}

jax.device_put = noting
whole = measured()
os.environ["TRACE_JAX_MEMORY_GIB"] = str(0.9 * whole[0] / 2**30)
print(json.dumps([whole, measured()]))
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.mark.parametrize("signal", ["performance", "curvature"])
def test_four_devices_with_a_quarter_of_the_parameters_each_equal_one(signal, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 512}
    tiny("llama", **sizes, head_dim=32, attention_bias=False, mlp_bias=False).save_pretrained(
        tmp_path
    )
    simulated = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    environment = os.environ | simulated | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", _SPREAD, tmp_path, signal]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    (whole_bytes, whole_share, whole), (bytes_each, share, spread) = json.loads(printed)
    assert (whole_share, share, bytes_each < 0.5 * whole_bytes) == (1, 0.25, True), (
        bytes_each,
        whole_bytes,
    )
    for name, (value, error, note) in whole.items():
        if not name.startswith(("residual", "products")):
            assert spread[name][:2] == pytest.approx([value, error], rel=5e-3, nan_ok=True), name
            assert note == spread[name][2] == ""
