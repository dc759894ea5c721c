PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: check test lint matrix faults

check: $(READY)  ## Run the conformance suite. Pass options in ARGS.
	$(BIN)/pytest suites/ -n auto $(ARGS)

test: $(READY)  ## Test the harness itself.
	$(BIN)/pytest tests/ -n 2 $(ARGS)

matrix: $(READY)  ## Run each framework in an environment of its own. Name some in ONLY.
	$(BIN)/python matrix/run.py $(ONLY) -- $(ARGS)

faults: $(READY)  ## Run the catalogue of wrong implementations.
	$(BIN)/python matrix/faults.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p clipcheck
	$(BIN)/mypy matrix benchmarks

$(READY): requirements/dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "clipcheck needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
