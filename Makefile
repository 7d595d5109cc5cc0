PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
NUMERICAL := $(addprefix tests/trace_jax/,estimators models tracing training) \
	tests/trace_analysis/signals/built_in

.PHONY: install run browser test docs bench

install: $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Compiling all of PyTorch and transformers to bytecode takes longer than the parts that are used.
$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile --editable ".[dev]"
	touch $@ $(VENV)/runnable

$(VENV)/runnable: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

run: $(VENV)/runnable
	$(BIN)/trace-jax run --preset=tour --out=runs/tour
	$(BIN)/trace-jax explain runs/tour --data=train --until=200

# The tests of the page need a Chromium.
browser: install
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| $(BIN)/playwright install chromium

# Tests compile without optimisation, for speed. The numerical ones run again as users compile.
test: browser
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy --no-error-summary
	$(BIN)/lint-imports > $(VENV)/imports.log || { cat $(VENV)/imports.log; false; }
	$(PYTEST)
	XLA_FLAGS= $(PYTEST) $(NUMERICAL)

docs: install
	$(BIN)/mkdocs build --quiet

# DADApy pins an old JAX, so it has an environment of its own.
$(VENV)/dadapy/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check dadapy
	touch $@

bench: browser $(VENV)/dadapy/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[dev,bench]"
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps -r benchmarks/peers.txt
	$(BIN)/python -m benchmarks --dadapy=$(VENV)/dadapy/bin/python --page=docs/performance.md $(BENCH)
