PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: setup demo test test-manual test-cluster test-install test-faults lint accuracy benchmark benchmark-gpu

setup: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/graphshard demo

test: setup
	$(BIN)/pytest --numprocesses 2

# Runs the examples, and the commands in the README and docs/.
test-manual: setup
	$(BIN)/pytest --numprocesses 2 -m manual

# Needs root, sshd and SLURM: see CONTRIBUTING.md.
test-cluster: setup
	$(BIN)/pytest -m cluster

# Installs the project in fresh environments: from a wheel, from git, and with the oldest dependencies.
test-install: setup
	$(BIN)/pytest -m install -k '$(ONLY)'

# Checks the tests themselves: each planted fault must make one fail.
test-faults: setup
	$(BIN)/python -m tests.planted_faults $(ONLY)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -m tests.style
	$(BIN)/mypy -p graphshard
	$(BIN)/lint-imports --no-cache

accuracy: setup
	$(BIN)/python -m benchmarks.accuracy $(ONLY)

benchmark: setup
	status=0; for name in speed transports startup default_epoch scaling timed scoring call_cost endpoint \
	    encoding databases labels five_commands growth partitioning; do \
	    $(BIN)/python -m benchmarks.$$name || status=1; done; exit $$status

# Installs nothing, so that it runs offline. Without .venv it uses the environment that has your CUDA build of torch.
benchmark-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu
