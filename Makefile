PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO := $(VENV)-demo
CUDA := $(VENV)-cuda
# The tests that start few programs or none.
QUICK := $(addprefix tests/judge/test_,replay.py shapes.py children.py coverage.py merging.py) tests/heap tests/journal tests/report \
	tests/test_layout.py tests/test_series.py $(addprefix tests/agent/test_,hooks.py pacer.py windows.py) tests/snapshot/test_blame.py \
	tests/supervisor/test_backlog.py tests/native/test_analysis.py tests/native/test_replays.py tests/bridge/test_types.py tests/fix/test_rewriting.py tests/test_docs.py

.PHONY: demo test test-quick test-newest test-cuda test-gpu test-old lint benchmark

# The example leaks, so status 3 is the right answer.
demo: $(DEMO)/.ready
	$(DEMO)/bin/unleak run examples/validation.py; test $$? -eq 3

test: $(READY)
	$(BIN)/pytest -n auto --dist worksteal

test-quick: $(READY)
	$(BIN)/pytest -n auto --dist worksteal $(QUICK)

test-newest:
	tests/versions.sh newest-python $(VENV)-newest
	tests/versions.sh free-threaded $(VENV)-free-threaded

# The GPU checks, on PyTorch's CUDA build and the stand-in for the driver. See docs/gpu.md.
test-cuda: $(CUDA)/.ready
	$(CUDA)/bin/python -m unleak.stand_in $(CUDA)/bin/pytest -n auto --dist worksteal tests/gpu tests/api/test_exhaustion.py \
		--ignore tests/gpu/test_standalone.py -k "not cpu" $(ARGS)

# It installs nothing, so $(PYTHON) must have the frameworks. See docs/gpu.md.
test-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) tests/gpu/standalone.py $(ARGS)

# Old frameworks that leak in ways the current ones do not. They need an environment of their own.
test-old:
	$(PYTHON) -m venv $(VENV)-old
	$(VENV)-old/bin/pip install -q torch==2.13.0 'numpy<2' drjit==0.4.6 warp-lang==0.9.0 pytest pytest-timeout -e .
	$(VENV)-old/bin/pytest tests/frameworks/old_versions.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

benchmark: $(READY)
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/run_cost.py

$(READY): requirements-dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt -e .
	touch $@

# It takes 5 GB. Most of that is never imported, so it is not compiled.
$(CUDA)/.ready: pyproject.toml
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/pip install -q --no-compile torch==2.14.1 numpy pytest pytest-timeout pytest-xdist -e '.[fix]'
	touch $@

# PyTorch warns if NumPy is missing.
$(DEMO)/.ready: pyproject.toml
	$(PYTHON) -m venv $(DEMO)
	$(DEMO)/bin/pip install -q -c requirements-dev.txt torch numpy -e .
	touch $@
