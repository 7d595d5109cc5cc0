import atexit
import importlib.metadata
import os
import shutil
import tempfile

import pytest

# Tests and the processes that they start share compilations, and leave the user's cache alone.
_CACHE = tempfile.mkdtemp(prefix="trace-jax-tests-")
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE)
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
# On such small inputs nearly all the time is compilation, and these flags cut it to a third.
_QUICK_COMPILATION = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILATION)


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but left blank. Rendering is slow, and the module fixtures cover it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


@pytest.fixture
def cli(capsys, unrendered):
    """Runs a command line in this process, and returns its status, output and messages."""
    from trace_launch.cli import execute

    def call(*words):
        capsys.readouterr()
        status = execute([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def float64():
    import jax

    with jax.enable_x64(True):
        yield
