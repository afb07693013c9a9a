PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint driver

demo: driver  ## Train for a minute on the best device, and print a sample.
	mkdir -p build
	$(BIN)/rnnx train --seconds 50 --out build/demo.safetensors --overwrite
	$(BIN)/rnnx sample build/demo.safetensors --prime "The " --temperature 0.6

test: $(VENV)/.dev driver  ## Test on every backend that is found. ARGS go to pytest.
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

driver: $(VENV)/.installed
	@$(BIN)/python -W ignore -c "import rnnx; raise SystemExit(rnnx.device('auto').backend == 'numpy')" || { \
		echo "No OpenCL device works here, so the cpu extra is added: Intel's CPU runtime (850 MB, Intel's licence)."; \
		$(PIP) --editable ".[cpu]" || echo "That failed, so rnnx will run on NumPy."; }

$(VENV)/.installed: setup.cfg pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 10) and 'rnnx needs Python 3.10 or later: try make PYTHON=python3.12')"
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@
