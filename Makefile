# Each target sets up what it needs. Choose with: make serve MODEL=... ARGS="--port 9000"
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
VENV ?= .venv
BIN := $(VENV)/bin
ANY_VERSION := >= (3, 11)
NEW_VERSION := >= (3, 12)
# The GPU and TPU kernels need the newer one.
NEW_PYTHON ?= $(shell scripts/find_python '$(NEW_VERSION)')
PYTHON ?= $(or $(NEW_PYTHON),$(shell scripts/find_python '$(ANY_VERSION)'),$(error Install Python 3.11 or later))
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile
# The tests start many Pythons, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# WITHOUT_LIBTPU=1 skips the tests that need the TPU's compiler, where it cannot be installed.
ifdef WITHOUT_LIBTPU
COMPILERS := .venv-accelerators/has-compilers-but-libtpu
COMPILER_PACKAGES = '.[dev,cuda]' $(subst jax[tpu],jax,$(shell $(NEW_PYTHON) -c 'import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["tpu"])'))
else
COMPILERS := .venv-accelerators/has-compilers
COMPILER_PACKAGES := '.[dev,cuda,tpu]'
endif

.PHONY: serve compilers test test-oracle test-accelerators test-tunix test-slow lint format bench bench-tunix gpu-check

serve: $(VENV)/has-base
	@extra=$$($(BIN)/python -c 'from jaxinfer.platform.host import accelerator; print(accelerator() or "")'); \
	if [ -n "$$extra" ] && [ "$$JAX_PLATFORMS" != cpu ]; then $(MAKE) $(VENV)/has-$$extra; fi
	exec $(BIN)/jaxinfer serve $(MODEL) $(ARGS)

test: $(VENV)/has-dev
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-oracle: $(VENV)/has-dev $(VENV)/has-oracle
	$(BIN)/pytest $(PARALLEL) -m 'oracle and not slow' $(ARGS)

compilers: $(COMPILERS)

test-accelerators: compilers
	.venv-accelerators/bin/pytest $(PARALLEL) --dist load -m 'accelerators and not slow' $(ARGS)

test-tunix: .venv-tunix/has-tunix
	.venv-tunix/bin/pytest -m tunix tests/api/test_tunix.py

bench-tunix: .venv-tunix/has-tunix
	.venv-tunix/bin/pytest benchmarks/test_rollouts.py $(ARGS)

test-slow: $(VENV)/has-dev $(VENV)/has-oracle $(VENV)/has-deploy .venv-clients/has-clients $(COMPILERS) test-tunix
	JAXINFER_TEST_CLIENTS=$(abspath .venv-clients/bin) $(BIN)/pytest -m 'slow and not accelerators and not tunix' $(ARGS)
	.venv-accelerators/bin/pytest --numprocesses 2 -m 'slow and accelerators' $(ARGS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

bench: $(VENV)/has-dev $(VENV)/has-bench
	$(BIN)/pytest benchmarks $(ARGS)

# Installs nothing and needs no network: it uses the machine's own JAX.
gpu-check:
	PYTHONPATH=.:checkpoints_convert:server:tests/support:benchmarks:$$PYTHONPATH $(PYTHON) -m gpu_check $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	@case $* in cuda* | tpu) $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 12))' || { \
	  echo "The GPU and TPU kernels need Python 3.12 or later. Install it, and delete $(VENV)." >&2; exit 1; } ;; esac
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@

$(COMPILERS): pyproject.toml
	$(or $(NEW_PYTHON),$(error The accelerator kernels need Python 3.12 or later)) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable $(COMPILER_PACKAGES)
	@touch $@ $(@D)/has-dev

.venv-clients/has-clients: tests/clients.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	@touch $@

.venv-tunix/has-tunix: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable '.[tunix]' hypothesis pytest pytest-benchmark
	@touch $@
