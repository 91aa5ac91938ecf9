PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
# Else each pytest worker would compile the package and the tests anew.
unexport PYTHONDONTWRITEBYTECODE

# One environment grows in three stages. Each file records that its stage is installed.
DEMO := $(VENV)/.demo
TEST := $(VENV)/.test
STACKS := $(VENV)/.stacks
# The oldest supported DuckDB, apart from the rest, to open traces as a stranger would.
OLD_DUCKDB := $(VENV)/duckdb-1.4

# Other environments are named PYTHON-TORCH. With -conda, torch is conda-forge's and not PyPI's.
ENVS ?= .envs
MATRIX ?= 3.12-2.6.0-conda 3.13-2.8.0-conda 3.14-2.10.0-conda 3.14-2.16.0
MATRIX_MARKS ?= not long and not exhaustive
MATRIX_TESTS := tests/unit/tracer/compat tests/system/tracer/test_versions.py \
    tests/system/diagnosis/test_cases.py tests/system/diagnosis/test_causes.py
PROBES ?=
NATIVE := tracer/_probes/native

.PHONY: demo test-fast test test-long test-stacks test-all test-sanitized test-opinfo test-matrix test-windows lint check-native wheel setup

demo: $(DEMO)
	@echo "Training an example that fails on purpose. The first run also builds the native probe."
	$(BIN)/nandbg run examples/reinforce_softmax_clip.py >/dev/null 2>&1 || true
	$(BIN)/nandbg why

test-fast: $(TEST)
	$(PYTEST) --ignore tests/stacks -m "not slow and not exhaustive"

test: $(TEST) $(OLD_DUCKDB)
	$(PYTEST) --ignore tests/stacks -m "not long and not exhaustive"

test-long: $(TEST) $(OLD_DUCKDB)
	$(PYTEST) --ignore tests/stacks -m "long and not exhaustive"

test-stacks: $(STACKS)
	$(PYTEST) tests/stacks -m "not exhaustive"

test-all: $(STACKS) $(OLD_DUCKDB)
	$(PYTEST)

test-sanitized: $(TEST)
	tests/support/sanitized.sh $(VENV) $(PYTEST) -m "native and not long and not exhaustive" \
	    tests/system/tracer tests/system/diagnosis/test_planted_fault.py \
	    tests/system/diagnosis/test_processes.py

test-opinfo: $(TEST)
	PYTHONPATH=tests/support $(BIN)/python -m opinfo $(OPINFO)

test-matrix: $(MATRIX:%=$(ENVS)/%/.ready)
	@failed=; for one in $(MATRIX); do echo "== $$one"; \
	    $(ENVS)/$$one/bin/pytest -q $(MATRIX_TESTS) -m "$(MATRIX_MARKS)" || failed="$$failed $$one"; \
	done; [ -z "$$failed" ] || { echo "Failed:$$failed"; exit 1; }

test-windows: $(TEST) $(ENVS)/windows/wine
	WINE_PYTHON=$(abspath $(ENVS)/windows) $(BIN)/pytest --noconftest tests/windows

wheel: $(TEST) $(PROBES:%=$(ENVS)/%/.ready)
	rm -rf build $(NATIVE)/prebuilt-probes
	for one in $(PROBES); do \
	    $(ENVS)/$$one/bin/python -m nandbg.tracer._probes.native.prebuild $(NATIVE) || exit 1; \
	done
	$(BIN)/python -m build --wheel --no-isolation
	rm -rf build $(NATIVE)/prebuilt-probes

lint: $(TEST)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files -z 'tracer/*.h' 'tracer/*.cpp' | xargs -0 $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --package nandbg._base.platform

# Once it has inlined them, GCC wrongly sees unset values in torch's and pybind11's small vectors.
check-native: export XDG_CACHE_HOME := $(abspath $(VENV))/strict
check-native: $(DEMO)
	CXXFLAGS='-Werror -Wno-maybe-uninitialized' NANDBG_PROBE=native $(BIN)/nandbg doctor \
	    || { cat "$$XDG_CACHE_HOME"/nandbg/*/failed.log; rm -rf "$$XDG_CACHE_HOME"; exit 1; }

setup: $(TEST)

$(DEMO): pyproject.toml requirements-demo.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-demo.txt --editable .
	@touch $@

$(TEST): requirements-test.txt $(DEMO)
$(STACKS): requirements-stacks.txt $(TEST)
$(TEST) $(STACKS):
	$(BIN)/pip install --quiet --disable-pip-version-check -r requirements-$(@F:.%=%).txt
	@touch $@

$(OLD_DUCKDB): | $(DEMO)
	$(BIN)/pip install --quiet --disable-pip-version-check --target $@ "duckdb==1.4.*"

$(ENVS)/%/.ready: parts = $(subst -, ,$*)
$(ENVS)/%/.ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge uv \
	    python=$(word 1,$(parts)) $(if $(word 3,$(parts)),"pytorch=$(word 2,$(parts))=cpu_generic*")
	$(@D)/bin/uv pip install --quiet --python $(@D)/bin/python --editable . pytest \
	    $(if $(word 3,$(parts)),,torch==$(word 2,$(parts)))
	@touch $@

$(ENVS)/windows/wine: pyproject.toml tests/windows/wine.sh
	tests/windows/wine.sh $(@D)
