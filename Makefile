# Each target installs what it needs into .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint .venv/constraints.txt
CHECK := OMP_NUM_THREADS=1 PREFNB_DEVICE=cpu PATH="$(BIN):$$PATH"

# The torch on PyPI needs CUDA 13, that is, driver 580. Older drivers get a build for CUDA 12 from PyTorch's own index.
# For CUDA 12.8, which Blackwell needs, the last build is of torch 2.11.
DRIVER := $(firstword $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null))
TORCH := torch
ifneq ($(filter 52% 53% 54% 55% 56%,$(DRIVER)),)
TORCH := torch --index-url https://download.pytorch.org/whl/cu126
else ifneq ($(filter 57%,$(DRIVER)),)
TORCH := torch==2.11.0 --index-url https://download.pytorch.org/whl/cu128
UNPIN := /^torch==/d
endif

.PHONY: demo lab test lint notebooks pytest export docs

demo: .venv/installed  ## Tune a small model with the DPO recipe
	$(BIN)/prefnb run dpo

lab: .venv/installed  ## Open the tour in JupyterLab
	PATH="$(BIN):$$PATH" jupyter lab nbs/index.ipynb

test: lint notebooks pytest  ## Every check

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: .venv/installed-dev
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && $(CHECK) PREFNB_CACHE="$$cache" nbdev-test --n-workers 2

pytest: .venv/installed-dev
	$(CHECK) pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder --durations 10

export: .venv/installed-dev  ## Write prefnb/ from nbs/, and the table of settings from prefnb/
	$(BIN)/nbdev-export
	$(BIN)/python docs/write_settings.py
	$(BIN)/python docs/write_from_trl.py

docs: .venv/installed-dev  ## Build the site in _docs/, from the notebooks and the manual
	$(BIN)/python docs/build_site.py

# torch goes first, so that everything else is resolved against the pinned build.
.venv/installed: settings.ini constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	sed '$(UNPIN)' constraints.txt > .venv/constraints.txt
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev,bench,quantization,tensorboard,wandb]'
	touch $@
