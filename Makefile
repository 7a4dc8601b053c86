PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Two processes of one thread each are faster than one of two. ARGS="-n 0" runs a single one.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

.PHONY: quickstart calls calls-twin calls-data countdown search widths overflow smollm2 continual walkthrough tables test test-slow test-services gpu-check peer lint install

# Settings go in ARGS: make quickstart ARGS="seed=1 run.dir=runs/seed1"
quickstart: install
	$(BIN)/forkwise run quickstart $(ARGS)

# Each trains what docs/results.md compares, checks the goals, and writes results/<name>.json.
search overflow widths smollm2 continual: install
	$(BIN)/python examples/reproduce/$@.py $(ARGS)

# DATA is a folder with SNIPS. bfloat16 trains twice as fast, where the processor has it.
# Huge pages cut the faults of the embedding's gradients, which each step allocates anew.
ROWS := runs/calls-data
CALLS = GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/forkwise run calls \
	task.train=$(ROWS)/train.jsonl task.validation=$(ROWS)/validation.jsonl \
	task.test=$(ROWS)/held-out.jsonl \
	$(shell grep -qswE '(avx512|amx)_bf16' /proc/cpuinfo && echo engine.dtype=bfloat16)
NEED_DATA = $(or $(DATA),$(error give the benchmark's folder as DATA=<folder>))

calls: calls-data
	$(CALLS) $(ARGS)

# The first stage has no threads, so the twin takes it over from runs/calls if that has it.
calls-twin: calls-data
	$(CALLS) run.dir=runs/calls-twin threads.max_width=1 \
		$(shell test -d runs/calls/stages/sft-merged && echo run.reuse=runs/calls) $(ARGS)

calls-data: install
	$(BIN)/python examples/snips.py "$(NEED_DATA)" $(ROWS)

countdown: install
	$(BIN)/python examples/reproduce/countdown.py "$(NEED_DATA)"

# Runs the commands of docs/walkthrough.md as they are printed, in runs/walkthrough.
walkthrough: install
	mkdir -p runs/walkthrough
	awk '/^```/ { inside = /sh$$/; next } inside' docs/walkthrough.md >runs/walkthrough/commands.sh
	cd runs/walkthrough && PATH=$(abspath $(BIN)):$$PATH bash -ex commands.sh

# Writes the figures of results/*.json into the Markdown files.
tables: install
	$(BIN)/python examples/reproduce/tables.py $(ARGS)

test: install
	$(PYTEST) -m "not slow and not services" $(ARGS)

test-slow: install
	$(PYTEST) -m "slow and not services" $(ARGS)

# Installs and starts real vLLM, Slurm and sshd, and runs the tests that need them.
test-services: install
	PYTHON=$(BIN)/python tests/services/run.sh $(ARGS)

# It installs nothing, since a GPU machine may have no network. With no VENV it takes PYTHON.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) examples/reproduce/gpu_check.py $(ARGS)

# Compiles llama.cpp for this processor, for `forkwise bench peer`. It takes many minutes.
peer: install
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" $(BIN)/pip install --constraint constraints.txt \
		--no-cache-dir --force-reinstall --no-binary llama-cpp-python llama-cpp-python==0.3.38

lint: install
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard models/cpu/csrc/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
