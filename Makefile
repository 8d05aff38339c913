PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-old lint benchmark

# The example leaks, so status 3 is the right answer.
demo: $(READY)
	$(BIN)/unleak run examples/validation.py; test $$? -eq 3

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4

# Old frameworks that leak in ways the current ones do not. They need an environment of their own.
test-old:
	$(PYTHON) -m venv $(VENV)-old
	$(VENV)-old/bin/pip install -q torch==2.13.0 'numpy<2' drjit==0.4.6 warp-lang==0.9.0 pytest pytest-timeout -e .
	$(VENV)-old/bin/pytest tests/old_versions.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run_cost.py

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@
