# Every target does its own set-up, in a virtual environment. PINS adds requirements to it.
PYTHON ?= python3
PINS ?=
NOTEBOOKS ?= notebooks/*.ipynb

GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m1 -o '^GPU')
CUDA := $(if $(GPU),cuda$(shell echo ,))

# With no GPU, the compiler plugin that the tests use complains at every start of JAX,
# so it stays out of the environment that people run.
VENV ?= .venv
DEV_VENV ?= $(if $(GPU),$(VENV),.venv-dev)

.PHONY: demo bench notebooks test test-gpu fuzz racecheck lint

demo: $(VENV)/.has-demo
	$(VENV)/bin/jaxgpuops demo $(ARGS)

bench: $(VENV)/.has-demo
	$(VENV)/bin/jaxgpuops bench $(ARGS)

notebooks: $(VENV)/.has-notebooks
	$(VENV)/bin/jupyter execute --inplace $(NOTEBOOKS)
	$(VENV)/bin/python notebooks/strip_times.py $(NOTEBOOKS)

test: $(DEV_VENV)/.has-dev
	$(DEV_VENV)/bin/python -m pytest -n auto --maxprocesses 8 $(ARGS)

test-gpu: $(DEV_VENV)/.has-dev
	$(DEV_VENV)/bin/python -m pytest -n auto --maxprocesses 8 -m gpu --require-gpu $(ARGS)

fuzz: $(DEV_VENV)/.has-dev
	$(DEV_VENV)/bin/python -m tests.fuzz $(ARGS)

# Without "--racecheck-report all" the checker stays silent about a missing barrier.
# XLA's autotuner stalls under it.
racecheck: $(DEV_VENV)/.has-dev
	XLA_FLAGS=--xla_gpu_autotune_level=0 \
	compute-sanitizer --tool racecheck --racecheck-report all --error-exitcode 1 \
		$(DEV_VENV)/bin/python -m pytest -m "gpu and races" --require-gpu $(ARGS)

lint: $(DEV_VENV)/.has-dev
	$(DEV_VENV)/bin/ruff check .
	$(DEV_VENV)/bin/ruff format --check .
	$(DEV_VENV)/bin/mypy

$(VENV)/.has-demo $(VENV)/.has-notebooks $(DEV_VENV)/.has-dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[$(CUDA)$(subst .has-,,$(@F))]" $(PINS)
	touch $@
