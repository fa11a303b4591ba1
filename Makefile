PYTHON ?= python3
BED ?= bookworm
SEEDS ?= 1-10000
BIN := .venv/bin
PEERS := build/benchmarks/peers

.PHONY: demo fine-tune test test-unit test-as-user test-cluster test-gpu simulate chaos bench bytecode lint install clean

demo: install
	$(BIN)/sis manager config.py </dev/null
	@echo
	@cat output/report.txt

fine-tune: .venv/.fine-tune
	$(BIN)/sis manager recipes/fine_tuning/config.py </dev/null
	@echo
	@cat output/fine_tuning/report.txt

test: bytecode
	$(BIN)/pytest -n 3 --dist worksteal $(PYTEST_ARGS)

# The tests that need neither a `sis` process nor torch.
test-unit: .venv/.dev
	$(BIN)/pytest tests/unit $(PYTEST_ARGS)

# Needs root. It runs `make test` as an ordinary user, in a copy of the checkout.
test-as-user:
	tests/as-user $(PYTEST_ARGS)

# Needs root on Debian 12. BED=trixie has newer versions: see tests/testbed/README.md.
test-cluster: bytecode
	TESTBED_SYSTEM=$(BED) tests/cluster/run $(PYTEST_ARGS)

# Needs an NVIDIA GPU, and a torch that can use it.
test-gpu: bytecode
	$(BIN)/pytest tests/gpu $(PYTEST_ARGS)

simulate: bytecode
	cd tests && ../$(BIN)/python -m simulation $(SEEDS) $(SIMULATION_ARGS)

# Needs root, and its second half the test bed. CHAOS_ARGS=--help lists the options.
chaos: bytecode
	cd tests && ../$(BIN)/python -m chaos $(CHAOS_ARGS)

# BENCH_ARGS=--help lists the options. Uphill is installed beside its peers, as a user would have it.
bench: install $(PEERS)/.installed
	$(PEERS)/bin/pip install --quiet .
	$(BIN)/python -m compileall -q sisyphus engines jobs
	$(BIN)/python benchmarks/run.py --sis $(PEERS)/bin/sis --peers $(PEERS) $(BENCH_ARGS)

$(PEERS)/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --requirement $<
	touch $@

# The tests start thousands of processes that write none themselves.
bytecode: .venv/.dev
	$(BIN)/python -m compileall -q sisyphus engines jobs

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --no-namespace-packages --cache-dir .mypy_cache/scripts recipes/language_model/scripts/*.py
	$(BIN)/mypy --no-namespace-packages --cache-dir .mypy_cache/scripts recipes/actor_learner/scripts/*.py
	$(BIN)/mypy --no-namespace-packages --cache-dir .mypy_cache/scripts recipes/fine_tuning/scripts/*.py
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml setup.py constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[torch]'
	touch $@

.venv/.fine-tune: .venv/.installed recipes/fine_tuning/requirements.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement recipes/fine_tuning/requirements.txt
	touch $@

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[torch,ray,tensorboard,frameworks,notify,dev]'
	touch $@

# Leaves work/, which holds results.
clean:
	rm -rf .venv build dist *.egg-info .*_cache
