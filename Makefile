# Every target sets up what it needs. `make run ARGS="--workers 2"` and `make test ARGS="-k trend"` pass ARGS on.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP_INSTALL := $(BIN)/pip install
TEST_TOOLS := java redis mariadb kcat git curl
# More processes than two cores, since a test on real servers mostly waits. A file's tests share their app.
BY_FILE := --dist loadfile --no-loadscope-reorder
# With no bytecode kept, each of the tests' processes would compile its modules again.
unexport PYTHONDONTWRITEBYTECODE
# On the tests' small frames more threads only add CPU time. The slow tests run with all of them.
quick test: export POLARS_MAX_THREADS ?= 1

.PHONY: run quick test lint chaos hosts bench clean tools kafka bytecode

run: $(VENV)/.installed
	@sh scripts/install-tools.sh --optional java redis mariadb
	@$(BIN)/adflow demo $(ARGS)

quick: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto -m "not (servers or slow or thorough or more_seeds)" $(ARGS)

test: $(VENV)/.installed-dev tools
	$(BIN)/python -m tests.support $(BIN)/pytest -n 5 $(BY_FILE) -m "not slow" $(ARGS)

lint: $(VENV)/.installed-dev node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	npm run --silent lint

# With no ARGS, the tests that are marked slow follow the faults.
chaos: $(VENV)/.installed-dev tools
	$(BIN)/python -m tests.chaos $(ARGS)
	$(if $(ARGS),,$(BIN)/python -m tests.support $(BIN)/pytest -n 6 $(BY_FILE) -m slow --durations=15)

# It needs root, for network namespaces.
hosts: $(VENV)/.installed-dev
	@sh scripts/install-tools.sh $(TEST_TOOLS)
	$(BIN)/python -m tests.hosts $(ARGS)

bench: $(VENV)/.installed-dev
	@sh scripts/install-tools.sh $(TEST_TOOLS)
	$(BIN)/python -m benchmarks $(ARGS)

tools:
	@sh scripts/install-tools.sh $(TEST_TOOLS) chromium promtool
	@sh scripts/install-tools.sh --optional helm

# Kafka's first start downloads it too. This does so ahead of time.
kafka: $(VENV)/.installed-dev
	$(BIN)/python -c 'from adflow.local import kafka; kafka.fetch_kafka(kafka.KAFKA_VERSION)'

# Compiles the modules that the tests import. Otherwise each of their processes would do so, all at once.
bytecode: $(VENV)/.installed-dev
	$(BIN)/pytest --collect-only -q | tail -n 1

clean:
	rm -rf $(VENV) node_modules dist .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "adflow needs Python 3.11 or later: install it, and run make with PYTHON=python3.11" >&2; exit 1; }
	@PYTHON=$(PYTHON) sh scripts/install-tools.sh venv
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(PIP_INSTALL) --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed

# Only the checks of the dashboard's JavaScript need Node.js.
node_modules/.package-lock.json: package-lock.json
	@sh scripts/install-tools.sh npm
	npm ci --silent --ignore-scripts
