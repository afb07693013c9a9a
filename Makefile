PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: demo test test-all test-cuda gpu-report lint docs driver

demo: driver  ## Train for a minute on the best device, and print a sample.
	mkdir -p build
	$(BIN)/rnnx train --seconds 50 --out build/demo.safetensors --overwrite
	$(BIN)/rnnx sample build/demo.safetensors --prime "The " --temperature 0.6

test: $(VENV)/.dev driver  ## The quick suite. QUICK=no adds the slow tests and a core on every driver. ARGS go to pytest.
	$(PYTEST) $(if $(filter no,$(QUICK)),,--quick) $(ARGS)

test-all: $(VENV)/.cuda $(VENV)/.docs driver  ## The whole matrix of drivers and strategies, of which CI runs a core.
	RNNX_TEST_ALL=1 $(MAKE) test test-cuda

test-cuda: $(VENV)/.cuda  ## Without a card: test the CUDA backend on NVIDIA's real libraries and a test double.
	RNNX_TEST_DOUBLE=1 $(PYTEST) -m "gpu or double" $(ARGS)

# It installs nothing. It takes PYTHON if that has pytest and PyTorch, and otherwise the venv, if there is one.
gpu-report:  ## With a GPU: its tests, then the benchmark, in nine minutes. See build/gpu-report.txt.
	@python=$(PYTHON); $(PYTHON) -c "from importlib.metadata import version as v; v('pytest'); v('torch')" 2>/dev/null \
		|| test ! -x $(BIN)/python || python=$(BIN)/python; $$python -m tests.report $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs  ## Build the manual into build/site. Any warning fails it.
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

driver: $(VENV)/.installed
	@$(BIN)/python -W ignore -c "import rnnx; raise SystemExit(rnnx.device('auto').backend == 'numpy')" || { \
		test -z "$$CC" || { echo "CC does not work, so rnnx will run on NumPy. \`rnnx devices\` says why."; exit 0; }; \
		echo "Neither a C compiler nor an OpenCL device works here, so the cc extra is added: Zig's compiler (400 MB)."; \
		$(PIP) --editable ".[cc]" || echo "That failed, so rnnx will run on NumPy."; }

$(VENV)/.installed: setup.cfg pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 10) and 'rnnx needs Python 3.10 or later: try make PYTHON=python3.12')"
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	touch $@

$(VENV)/.docs: $(VENV)/.installed
	$(PIP) --editable ".[docs]"
	touch $@

# cuDNN is pinned because the double leans on behaviour that NVIDIA does not document.
$(VENV)/.cuda: $(VENV)/.dev
	$(PIP) --editable ".[cuda13]" "nvidia-cudnn-cu13==9.29.0.40" cuda-bindings "cuda-toolkit[crt]"
	touch $@
