PYTHON ?= python3
VENV ?= .venv
# The release that the tests are run with; PyPI's later ones need CUDA 13. One that is in $(VENV) is kept.
TORCH ?= torch==$(if $(filter cuda12,$(GPU)),2.9.1,2.13.0)
PYTEST_ARGS ?=
LAB_ARGS ?=

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --progress-bar off

# The CuPy that suits the NVIDIA driver, if there is one. Override with GPU=cuda12, GPU=cuda13 or GPU=.
DRIVER := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\).*/\1/p' | head -n 1)
GPU ?= $(shell d='$(DRIVER)'; if [ "$${d:-0}" -ge 13 ]; then echo cuda13; elif [ "$$d" = 12 ]; then echo cuda12; fi)

comma := ,
LAB := $(VENV)/.installed-lab$(GPU:%=-%)
DEV := $(VENV)/.installed-dev$(GPU:%=-%)

.PHONY: help lab test lint setup

help:
	@echo "make lab    set up $(VENV) and open the tour in JupyterLab"
	@echo "make test   set up $(VENV) and run the tests"
	@echo "make lint   run ruff and mypy"
	@echo "make setup  only set up $(VENV), for development"

lab: $(LAB)
	$(BIN)/python -m gradlab lab $(LAB_ARGS)

# One thread for each worker, or they fight over the cores.
test: $(DEV)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

setup: $(DEV)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "gradlab needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(LAB): pyproject.toml | $(BIN)/pip
	$(if $(DRIVER),$(if $(GPU),,@echo "CuPy is left out: it needs a driver for CUDA 12 or later (found: $(DRIVER))."))
	$(INSTALL) -e '.[lab$(GPU:%=$(comma)%)]'
	@touch $@

$(DEV): pyproject.toml | $(BIN)/pip
	$(BIN)/python -c 'import torch' 2>/dev/null || $(INSTALL) '$(TORCH)'
	$(INSTALL) -e '.[lab,dev,$(or $(GPU),nvrtc)]'
	@touch $@ $(LAB)
