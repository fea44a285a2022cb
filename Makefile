PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
TEST_WORKERS ?= auto

.PHONY: demo test test-bounds test-install lint format docs bench compare

demo: $(VENV)/.has-test
	$(BIN)/python examples/diagnose.py

test: $(VENV)/.has-test
	$(BIN)/pytest -q --numprocesses $(TEST_WORKERS) --maxprocesses 4 --dist loadfile

# Checked kernels need a cache of their own. The public data would only add time.
test-bounds: $(VENV)/.has-test
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(abspath $(VENV))/bounds-cache SEPSET_DATA=none \
		$(BIN)/pytest -q -rfE -m "not once" --ignore tests/test_startup.py

test-install: | $(BIN)/python
	bash .ci/check-install $(abspath $(BIN))/python

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/asv check --environment existing:$(BIN)/python

format: $(VENV)/.has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(VENV)/.has-dev
	rm -rf docs/generated
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

bench: $(VENV)/.has-dev
	$(BIN)/asv machine --yes
	$(BIN)/asv run --environment existing:$(BIN)/python $(ARGS)

compare: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The project, with the extra that the stamp is named after.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
