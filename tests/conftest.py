import atexit
import functools
import gc
import importlib.metadata
import os
import shutil
import tempfile

import numpy as np
import pytest

# Tests and the processes that they start share compilations, and leave the user's cache alone.
_CACHE = tempfile.mkdtemp(prefix="trace-jax-tests-")
atexit.register(shutil.rmtree, _CACHE, ignore_errors=True)
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", _CACHE)
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", "-1")  # a cap rescans it at each write
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# On such small inputs nearly all the time is compilation, and these flags cut it to a third.
# `make test` runs the numerical tests again with XLA_FLAGS empty, as users have it.
_QUICK_COMPILATION = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    _QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _QUICK_COMPILATION)
# Most of the rest is tracing, which records tracebacks and makes many short-lived objects.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
gc.set_threshold(100_000, 50, 100)


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.parent.name != "trace_launch")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that cannot run, for want of a browser or a library, has not passed."""
    report = yield
    if report.skipped:
        report.outcome, report.longrepr = "failed", f"No test may be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def no_drawing_helpers():
    """They would not see what a test patches. The tests that run real commands have them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trace_analysis.report.drawing.PANELS_FOR_A_HELPER", 10**9)
        yield


@pytest.fixture(autouse=True)
def no_empty_comparisons(monkeypatch):
    """An empty array is close to anything, so a comparison with one would always pass."""

    def guarded(compare, position):
        @functools.wraps(compare)
        def checked(*args, **kwargs):
            assert np.size(args[position]), "an empty array was compared"
            return compare(*args, **kwargs)

        return checked

    for kind in (type(pytest.approx(0)), type(pytest.approx(np.zeros(1)))):
        monkeypatch.setattr(kind, "__eq__", guarded(kind.__eq__, 1))
    for name in ("assert_allclose", "assert_array_equal"):
        monkeypatch.setattr(np.testing, name, guarded(getattr(np.testing, name), 0))


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are built but left blank. Rendering is slow, and the module fixtures cover it."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


@pytest.fixture
def undrawn(monkeypatch):
    """For tests that write many reports and read only their text: no figure is even built."""
    monkeypatch.setattr("trace_analysis.report.paper.save", lambda *_: None)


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
