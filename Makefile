# uv finds or downloads the interpreter in .python-version. Any Python 3 can install uv itself.
PYTHON ?= python3
BIN := .venv/bin
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) pip install --quiet --python $(BIN)/python --constraint constraints.txt
EXTRAS := cluster,dev,nnunet,peers,rdata,refine,tensorboard

# uv installs no bytecode, so Python must be free to cache it on first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: paper setup test lint notebooks pytest docs pins

paper: .venv/installed
	$(BIN)/lymphoseg reproduce

setup: .venv/installed-extras

test: setup
	OMP_NUM_THREADS=1 $(MAKE) -j 3 pytest notebooks lint

# This is nbdev-test. At exit, each notebook's shell runs a full garbage collection, which gc.freeze makes instant.
notebooks: setup
	$(BIN)/python -c 'import gc; gc.set_threshold(200_000); import nbdev.test; nbdev.test.nbdev_test.__wrapped__(n_workers=0); gc.freeze()'

pytest: setup
	$(BIN)/pytest -q -n 2 --dist worksteal

docs: setup
	PATH="$(CURDIR)/$(BIN):$$PATH" nbdev-docs --n-workers 0

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Run after a change to the dependencies. Versions that still resolve are kept.
pins: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --universal --python-version $(shell cat .python-version) \
		--no-header --no-annotate --quiet --output-file constraints.txt

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/python -m pip install --quiet uv

.venv/python-version: .python-version | $(UV)
	$(UV) venv --quiet --clear --python $(shell cat .python-version) .venv
	cp .python-version $@

.venv/installed: pyproject.toml constraints.txt .venv/python-version | $(UV)
	$(INSTALL) --editable .
	touch $@

.venv/installed-extras: pyproject.toml constraints.txt .venv/python-version | $(UV)
	$(INSTALL) --editable '.[$(EXTRAS)]'
	touch .venv/installed $@
