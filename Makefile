# Each target sets up what it needs. Choose with: make serve MODEL=... ARGS="--port 9000"
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: serve test test-oracle test-slow lint format bench
.DELETE_ON_ERROR:

serve: $(VENV)/has-base
	exec $(BIN)/jaxinfer serve $(MODEL) $(ARGS)

test: $(VENV)/has-dev
	$(BIN)/pytest $(ARGS)

test-oracle: $(VENV)/has-dev $(VENV)/has-oracle
	$(BIN)/pytest -m oracle $(ARGS)

test-slow: $(VENV)/has-dev $(VENV)-clients/has-clients
	JAXINFER_TEST_CLIENTS=$(abspath $(VENV)-clients/bin) $(BIN)/pytest -m slow $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/has-dev
	$(BIN)/pytest benchmarks $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("jaxinfer needs Python 3.11 or later: run make with PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

$(VENV)-clients/has-clients: tests/clients.txt
	$(PYTHON) -m venv $(VENV)-clients
	$(VENV)-clients/bin/pip install --quiet --requirement $<
	@touch $@
