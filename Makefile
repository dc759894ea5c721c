PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
WITH_TRANSFORMERS := $(VENV)/.with-transformers

.PHONY: check test test-fast install lint matrix findings faults jobs one-run example

check: $(READY)  ## Run the conformance suite. Pass options in ARGS.
	$(BIN)/pytest suites/ -n auto $(ARGS)

test: $(WITH_TRANSFORMERS)  ## Test the harness itself.
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/ -n 3 --dist worksteal $(ARGS)

test-fast: $(READY)  ## Only the tests that start no ranks.
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/ -n 2 --dist worksteal -m "not ranks" $(ARGS)

install: $(READY)  ## Only build the environment.

matrix: $(READY)  ## Run each framework in an environment of its own. Name some in ONLY.
	$(BIN)/python -m matrix.run $(ONLY) -- $(ARGS)

findings: $(READY)  ## Run the scripts that confirm each finding, and the replays of public bugs. Name some in ONLY.
	$(BIN)/python -m matrix.findings $(ONLY)

jobs: $(READY)  ## Run `check` and `parity` on a job of each framework, and check real flags.
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/jobs/frameworks.py tests/jobs/flags.py -n 2 $(ARGS)

one-run: $(READY)  ## Run `check` on right jobs under 20 seeds, and on the catalogue's wrong trainers.
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/jobs/one_run.py -n 2 $(ARGS)

example: $(WITH_TRANSFORMERS)  ## Audit distilgpt2, which is downloaded from Hugging Face.
	$(BIN)/pytest examples/ $(ARGS)

faults: $(READY)  ## Run the catalogue of wrong implementations.
	$(BIN)/python -m matrix.faults $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy -p clipcheck
	$(BIN)/mypy -p matrix -p benchmarks

$(READY): requirements/dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "clipcheck needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

$(WITH_TRANSFORMERS): $(READY) requirements/example.txt
	$(BIN)/pip install --quiet -r requirements/example.txt
	touch $@
