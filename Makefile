PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# A second environment with only the oldest supported DuckDB, to open traces as a stranger would.
OLD_DUCKDB := $(VENV)/duckdb-1.4

.PHONY: demo test test-all test-fast lint setup

# The example fails on purpose. `nandbg why` then prints what the tracer found.
demo: $(READY)
	-$(BIN)/nandbg run examples/reinforce_softmax_clip.py >/dev/null 2>&1
	$(BIN)/nandbg why

test: $(READY) $(OLD_DUCKDB)
	$(BIN)/pytest -n 2 --dist worksteal -m "not exhaustive"

test-all: $(READY) $(OLD_DUCKDB)
	$(BIN)/pytest -n 2 --dist worksteal

test-fast: $(READY)
	$(BIN)/pytest -n 2 -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt --editable .
	touch $@

$(OLD_DUCKDB): | $(READY)
	$(BIN)/pip install --quiet --target $@ "duckdb==1.4.*"
