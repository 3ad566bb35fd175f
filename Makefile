# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt

# Outside data for the conformance checks, which the product and its tests do not need.
AIRLINE ?= ../shared/data/airline
CHINOOK ?= ../shared/data/chinook
BANKING77 ?= ../shared/data/banking77
LOCAL_MODEL ?= ../shared/local-model/serve
MODEL_CACHE ?= $(HOME)/.cache/counterfoil/local-model

export LANGSMITH_TRACING := false
# The tests start many processes, and each would otherwise compile our source anew.
unexport PYTHONDONTWRITEBYTECODE

EXAMPLES := helpdesk studio analyst
LONG := long-programs long-airline long-suite long-trips long-chaos long-installs long-clients long-models

.PHONY: demo quick test examples $(EXAMPLES) chinook lint web web-check bench bench-more soak conformance $(LONG) conformance-short short-ledger short-clients lock

demo: .venv/.runtime
	@$(BIN)/counterfoil demo

quick: .venv/.dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --quick tests

test: .venv/.dev $(if $(shell command -v npm),node_modules/.installed)
	$(BIN)/pytest -q -n auto --maxprocesses 4

# Each has an environment of its own.
examples: $(EXAMPLES)

$(EXAMPLES):
	$(MAKE) --no-print-directory --directory examples/$@ test

chinook: analyst
	$(if $(wildcard $(CHINOOK)),PYTHONPATH=examples/analyst examples/analyst/$(BIN)/python -m conformance.chinook $(CHINOOK),@echo "No data at $(CHINOOK): skipping the analyst's answers.")

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The generated types and the console's files, which are committed.
WEB := clients/typescript/src/generated src/counterfoil/server/static

web: .venv/.dev node_modules/.installed
	$(BIN)/counterfoil contracts export clients/typescript/contracts
	npm run --silent build

web-check: .venv/.dev node_modules/.installed
	@before=$$(mktemp -d) && cp -r $(WEB) $$before && $(MAKE) --no-print-directory web && \
	for folder in $(WEB); do \
		diff -rq $$before/$$(basename $$folder) $$folder || { echo "Stale: commit what \`make web\` wrote."; exit 1; }; \
	done && rm -r $$before
	npm run --silent lint

# The servers go in .peers, on Python 3.12 or later: BENCH_PYTHON says where, if it is not on PATH. Try ARGS=--help.
bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

bench-more: .venv/.dev
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.contracts
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.console
	$(BIN)/python -m benchmarks.memory

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

# With --jobs its parts run side by side. What is timed comes last, when the machine is quiet.
conformance: $(LONG) chinook
	$(BIN)/python -m benchmarks.scale --strict --only waking

long-suite: .venv/.long node_modules/.installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --full --timeout 1200

long-programs: .venv/.long
	$(BIN)/python -m conformance.programs --seed 1 --programs 400 --postgres
	$(BIN)/python -m conformance.programs

long-trips: .venv/.long
	$(BIN)/python -m conformance.trips
	$(BIN)/python -m conformance.trips --trips 8 --faults 1 --without no-resend
	$(BIN)/python -m conformance.trips --trips 8 --faults 1 --without early
	$(BIN)/python -m conformance.trips --trips 8 --faults 1 --without inbox

long-chaos: .venv/.long
	$(BIN)/python -m conformance.chaos
	$(BIN)/python -m conformance.chaos --runs 120 --faults 20 --without fence
	$(BIN)/python -m conformance.chaos --runs 240 --faults 48 --without ledger

long-installs: .venv/.long
	$(BIN)/python conformance/install.py
	$(BIN)/python -m conformance.versions

long-airline: .venv/.long
	$(BIN)/python -m conformance.airline $(AIRLINE)
	$(BIN)/python -m conformance.airline $(AIRLINE) --postgres --no-stock

long-clients: .venv/.long
	$(BIN)/python -m conformance.server
	$(BIN)/python -m conformance.clients
	$(BIN)/python -m conformance.differential
	$(BIN)/python -m conformance.mcp

long-models: .venv/.long
	$(BIN)/python -m conformance.reliability
	$(BIN)/python -m conformance.banking77 $(BANKING77)
	$(BIN)/python conformance/local_model.py $(LOCAL_MODEL) --cache $(MODEL_CACHE)

# Speed is left to `make bench`: on a shared machine a timing says nothing.
conformance-short: short-clients short-ledger chinook

# Two halves, which `make --jobs 2` runs side by side.
short-clients: .venv/.dev
	$(BIN)/python -m conformance.server --short
	$(BIN)/python -m conformance.clients --short
	$(BIN)/python -m conformance.differential --short
	$(BIN)/python -m conformance.mcp
	$(BIN)/python conformance/install.py --only wheel
	$(BIN)/python -m conformance.versions --short

short-ledger: .venv/.dev
	$(if $(wildcard $(AIRLINE)),$(BIN)/python -m conformance.airline $(AIRLINE) --short --no-stock,@echo "No data at $(AIRLINE): skipping the airline replay.")
	$(BIN)/python -m benchmarks --short --strict --only storage
	$(BIN)/python -m benchmarks.contracts --short
	$(BIN)/python -m conformance.chaos --runs 40 --faults 10
	$(BIN)/python -m conformance.trips --trips 20 --faults 4 --seed 45
	$(BIN)/python -m conformance.programs --short
	$(BIN)/pytest -q --full tests/graph/test_memory_search.py -k 'pgvector and (own_store or tenants)'

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev --group embeddings pyproject.toml examples/*/requirements.txt --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[postgres,evals,testing]' --group dev
	@touch $@

# Before any long check, so that none has packages installed under it.
.venv/.long: .venv/.dev
	$(INSTALL) --group embeddings
	@touch $@

node_modules/.installed: package-lock.json
	npm ci --silent
	@touch $@
