PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test test-slow lint llama ollama test-llama test-engines test-gpu test-sim

run: $(VENV)/.run
	@$(BIN)/driftmatrix quick $(ARGS)

test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

# Real models, a browser, exporters, runs that are killed, and checks that are repeated over many models.
test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'slow and not engines and not llama' $(ARGS)

test-engines: llama ollama $(VENV)/.engines
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m 'engines or llama' $(ARGS)

# Fails, and does not skip, where torch finds no accelerator. It downloads no model, and prints a table for the docs.
test-gpu: $(VENV)/.test
	$(BIN)/python -m pytest -s -m gpu $(ARGS)

# The same tests on a simulated second device, which refuses FP64 and any operation that mixes it with the CPU.
test-sim: $(VENV)/.test
	DRIFTMATRIX_TEST_DEVICE=sim $(BIN)/python -m pytest -n 2 --dist worksteal -m gpu $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A real llama-server, from conda-forge. The tests start it on loopback, and skip where it is missing.
llama: .tools/llama/bin/llama-server

test-llama: llama $(VENV)/.test
	$(BIN)/python -m pytest -m llama $(ARGS)

.tools/llama/bin/llama-server:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/llama --override-channels -c conda-forge 'llama.cpp=*=cpu*'

ollama: .tools/ollama/bin/ollama

.tools/ollama/bin/ollama:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/ollama --override-channels -c conda-forge 'ollama=*=cpu*'

$(VENV)/.run: pyproject.toml
	@echo "Setting up $(VENV); the first time takes a few minutes." >&2
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@$(PIP) '$(TORCH)' -e . >$(VENV)/install.log 2>&1 || { cat $(VENV)/install.log >&2; exit 1; }
	@touch $@

$(VENV)/.test: $(VENV)/.run
	$(PIP) '$(TORCH)' -e '.[test]'
	@touch $@

$(VENV)/.engines: $(VENV)/.test
	$(PIP) '$(TORCH)' -e '.[engines]'
	@touch $@

$(VENV)/.lint: $(VENV)/.run
	$(PIP) '$(TORCH)' -e '.[lint]'
	@touch $@
