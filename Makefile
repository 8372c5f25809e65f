# Every target sets up .venv first. ARGS passes further options, as in: make reproduce ARGS="--seeds 1"
SHELL := /bin/bash
PYTHON ?= python3
STUDY ?= demo
BIN := $(CURDIR)/.venv/bin
READY := .venv/.installed
# The interpreter is resolved before .venv joins the PATH. VENV_OPTIONS is --clear if .venv has another interpreter.
VENV_OPTIONS := $(shell $(PYTHON) tools/check_python.py)
ifneq ($(filter-out 0,$(.SHELLSTATUS)),)
$(error Choose another interpreter with PYTHON=, as in: make PYTHON=python3.15)
endif
INTERPRETER := $(shell $(PYTHON) -c "import os, sys; print(os.path.realpath(sys.executable))")
export PATH := $(BIN):$(PATH)
# Values reach the shell through the environment, so that a path with spaces or quotes stays one word.
export STUDY DATA BUDGET OUT
OPTIONS = $${OUT:+--out "$$OUT"} $(ARGS)
ON_DATA = $${DATA:+--data "$$DATA"}
FROM_RECORDS = nbs/findings/*.ipynb nbs/guides/04_the_recipe.ipynb

.PHONY: reproduce report bench test lint export lab docs reference results-versions FORCE

reproduce: export
	@fourierdg reproduce "$$STUDY" $(ON_DATA) $${BUDGET:+--budget "$$BUDGET"} $(OPTIONS)

report: export
	@fourierdg report $(OPTIONS)

bench: export
	@fourierdg bench $(ON_DATA) $(OPTIONS)

test: lint
	OMP_NUM_THREADS=1 nbdev-test --n-workers 2
	OMP_NUM_THREADS=1 pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	@$(BIN)/python tools/export.py --check
	ruff check . && ruff format --check .
	lint-imports
	mypy

export: $(READY)
	@$(BIN)/python tools/export.py

lab: $(READY)
	JUPYTER_CONFIG_PATH=tools/lab jupyter-lab $$([ "$$(id -u)" = 0 ] && echo --allow-root) $(ARGS)

docs: export
	@command -v quarto >/dev/null || { echo "make docs needs Quarto: https://quarto.org, or conda-forge's quarto"; exit 1; }
	nbdev-docs --n-workers 2

reference: export
	@$(BIN)/python tools/reference.py
	jupyter-nbconvert --execute --inplace --ExecutePreprocessor.store_widget_state=False $(FROM_RECORDS)
	for notebook in $(FROM_RECORDS); do nbdev-clean --fname $$notebook; done

results-versions: export
	OMP_NUM_THREADS=1 python tools/results_versions.py $(ARGS)

$(READY): settings.ini pyproject.toml $(if $(VENV_OPTIONS),FORCE)
	@echo "Installing into .venv; PyTorch takes some minutes"
	"$(INTERPRETER)" -m venv $(VENV_OPTIONS) .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@
