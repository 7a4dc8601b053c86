PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: quickstart search widths overflow test test-slow lint install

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

$(VENV)/.installed: pyproject.toml constraints.txt engine/_kernels.c engine/_linear.h
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
