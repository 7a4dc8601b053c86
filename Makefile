PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart search widths overflow smollm2 continual test test-slow lint install

# Settings go in ARGS: make quickstart ARGS="seed=1 run.dir=runs/seed1"
quickstart: install
	$(BIN)/forkwise run quickstart $(ARGS)

# Each trains what docs/results.md compares, and checks the goals.
search overflow: install
	$(BIN)/forkwise run $@ run.dir=runs/$@
	$(BIN)/forkwise run $@ run.dir=runs/$@-twin threads.max_width=1
	$(BIN)/python .ci/check_$@.py runs/$@ runs/$@-twin

widths: install
	$(BIN)/forkwise run widths run.dir=runs/widths
	$(BIN)/forkwise run widths run.dir=runs/widths-1 latency.workers=1
	$(BIN)/forkwise run widths run.dir=runs/widths-2 latency.workers=2 latency.spawn_cost=5
	$(BIN)/python .ci/check_widths.py runs/widths runs/widths-1 runs/widths-2

smollm2: install
	$(BIN)/python .ci/compare_merges.py smollm2 runs/smollm2-merges
	$(BIN)/python .ci/check_smollm2.py runs/smollm2-merges

continual: install
	for seed in 0 1 2; do \
	  $(BIN)/python .ci/compare_merges.py continual runs/continual-$$seed seed=$$seed || exit; \
	done
	$(BIN)/python .ci/check_continual.py runs/continual-[012]

test: install
	$(BIN)/pytest -m "not slow" $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

lint: install
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt models/cpu/_kernels.c models/cpu/_linear.h
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
