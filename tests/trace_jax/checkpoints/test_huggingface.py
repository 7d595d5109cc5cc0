"""The hub's own client, on a server of our own and on a cache with no server."""

import functools
import http.server
import threading

import huggingface_hub
import pytest

import trace_jax
from trace_jax.checkpoints.huggingface import beside_weights


@pytest.fixture
def answer(tmp_path, monkeypatch):
    """The status and headers with which the server answers everything."""
    given = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(given["status"])
            for header, value in given["headers"].items():
                self.send_header(header, value)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(
            huggingface_hub.hf_hub_download, endpoint=endpoint, token=False
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        yield given
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "reason"),
    [
        (401, "GatedRepo", "Access to model org/name is restricted"),
        (404, "RevisionNotFound", "Invalid rev id: step9"),
        (404, "RepoNotFound", "No such repository"),
        (403, "", "Please enable access to public gated repositories"),
    ],
)
def test_a_refusal_gives_the_hubs_own_reason(answer, status, code, reason):
    answer.update(status=status, headers={"X-Error-Code": code, "X-Error-Message": reason})
    with pytest.raises(trace_jax.TraceError, match=reason) as refusal:
        trace_jax.from_pretrained("hf://org/name", revision="step9")
    assert "127.0.0.1" not in str(refusal.value)


def test_a_cached_model_does_without_a_file_that_it_never_had(answer, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--org--name", "a" * 40
    for path in (
        repository / "refs" / "main",
        repository / "snapshots" / commit / "config.json",
        repository / ".no_exist" / commit / "special_tokens_map.json",
    ):
        path.parent.mkdir(parents=True)
        path.write_text(commit)
    fetch = functools.partial(beside_weights, "hf://org/name")
    answer.update(status=403, headers={})
    assert fetch("special_tokens_map.json") is None
    # The hub may well have this one, and it may change the token ids.
    with pytest.raises(trace_jax.TraceError, match="cannot be fetched"):
        fetch("tokenizer_config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (fetch("tokenizer_config.json"), fetch("config.json").name) == (None, "config.json")
    with pytest.raises(trace_jax.TraceError, match="offline mode"):
        fetch("tokenizer.json")
