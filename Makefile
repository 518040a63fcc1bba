PYTHON ?= python3
BIN := .venv/bin
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: setup demo test lint docs check-install

setup: .venv/.dev

# Torch comes first and alone, so that nothing else can pull in another build of it.
.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/.base
	$(BIN)/marl league churn/skirmish-v0 --steps 5M --out $(RUN)
	$(BIN)/marl report $(RUN)
	$(BIN)/marl render $(RUN)
	$(BIN)/marl exploit $(RUN)
	$(BIN)/marl tournament $(RUN)

# Tests start many processes, which would each compile the source where bytecode is not written.
# The two test processes get a thread each, as idle threads spin on the other's core.
# tests/conftest.py sets the order of the files. Plugins are named, because pytest would rewrite
# the asserts in the whole package of each one that it finds by itself, and so in all of marl.
test: .venv/.dev
	$(BIN)/python -m compileall -q -j 2 marl envs
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder --disable-plugin-autoload \
		-p xdist.plugin -p _hypothesis_pytestplugin -p marl.testing.plugin

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.dev
	$(BIN)/python docs/site_sources.py
	$(BIN)/zensical build --clean --strict

check-install:
	PYTHON=$(PYTHON) bash tests/release/install_check.sh
