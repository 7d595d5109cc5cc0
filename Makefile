PYTHON ?= python3
VENV ?= .venv
TESTS ?= not slow
BIN := $(VENV)/bin

.PHONY: install run browser test bench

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
	$(BIN)/trace-jax run --preset=quick --out=runs/quick

# The tests of the page need a Chromium. Without one they are skipped, and pytest says so.
browser: install
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| $(BIN)/playwright install chromium \
		|| echo "No Chromium could be found or installed, so the report's page will not be tested."

test: browser
	$(BIN)/ruff check --quiet .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy --no-error-summary
	$(BIN)/lint-imports > $(VENV)/imports.log || { cat $(VENV)/imports.log; false; }
	PYTHONDONTWRITEBYTECODE= OPENBLAS_NUM_THREADS=1 \
		$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "$(TESTS)"

bench: install
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[bench]"
	$(BIN)/python -m benchmarks
