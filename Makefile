# Every target sets up .venv by itself. PYTHON= chooses the interpreter that it is made from,
# and ARGS= is passed on, as in: make test ARGS="-k queue"

VENV := .venv
BIN := $(VENV)/bin
IS_RECENT := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for each in python3 python3.13 python3.12 python3.11 python; do \
	$$each $(IS_RECENT) 2>/dev/null && echo $$each && exit; done; echo python3)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# Many tests wait for a node's timers, so it takes four workers to keep two cores busy.
WORKERS ?= 4
PYTEST := $(BIN)/python -m pytest -n $(WORKERS)
# Without cached bytecode, each worker of each pass would rewrite every test's assertions again.
unexport PYTHONDONTWRITEBYTECODE
# As an installation has it, so that the first nodes do not each compile it all.
COMPILE := $(BIN)/python -m compileall -q meshmq consensus mesh node

COMPILED := build/compiled
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
SOURCES := setup.py pyproject.toml $(shell find meshmq consensus mesh node -name '*.py')
# The appended path lets the tests import each other, and leaves MeshMQ to the installation.
PYTEST_COMPILED := $(COMPILED)/bin/python -P -m pytest -n $(WORKERS) --import-mode=append \
	-o pythonpath= --compiled

.PHONY: help demo test-fast test test-compiled test-all test-containers test-k8s lint-deploy lint \
	docs bench simulate differential rabbitmq clean
.NOTPARALLEL:

help:
	@echo "make demo      run three regions, cut a link and kill a node under load, then serve"
	@echo "make test-fast run the unit tests, in under a minute"
	@echo "make test      run the tests that need only Python"
	@echo "make test-compiled  run them on the compiled form"
	@echo "make test-all  run both, and the tests that are slow or need a system package"
	@echo "make test-containers, test-k8s, lint-deploy  see docs/deploying.md"
	@echo "make lint      check the style, the imports and the types"
	@echo "make docs      renew docs/commands.md from the program"
	@echo "make bench     compile, and compare with the other brokers that are installed"
	@echo "               ARGS=events, best-case or conditions runs one part; --help lists all"
	@echo "make simulate  run the deterministic simulator"
	@echo "make differential  compare with a real RabbitMQ on random operations"
	@echo "make clean     remove $(VENV) and what the tools have left"

demo: $(VENV)/has-meshmq
	@$(COMPILE)
	@exec $(BIN)/meshmq demo $(ARGS)

test-fast: $(VENV)/has-test
	$(PYTEST) --dist worksteal -m "not system" tests/unit $(ARGS)

test: $(VENV)/has-test
	@$(COMPILE)
	$(PYTEST) --dist worksteal -m "not (system or slow)" $(ARGS)

# pytest ends with 5 when it selects nothing.
test-compiled: $(VENV)/has-test $(COMPILED)/bin/meshmq
	$(PYTEST_COMPILED) --dist worksteal -m "not (system or pure)" $(ARGS) || [ $$? -eq 5 ]

test-all: test test-compiled $(VENV)/has-clients tests/clients/node_modules rabbitmq
	$(PYTEST) --dist loadgroup -m "(system or slow) and pure" $(ARGS) || [ $$? -eq 5 ]
	$(PYTEST_COMPILED) --dist loadgroup -m "system and not pure" $(ARGS) || [ $$? -eq 5 ]

# These read BASE_IMAGE, and test-k8s also IMAGE_LOADER, from the command line or the environment.
test-containers: $(VENV)/has-test $(VENV)/has-containers
	$(BIN)/python -m pytest -s deploy/tests/test_containers.py $(ARGS)

test-k8s: $(VENV)/has-test
	$(BIN)/python -m pytest -s deploy/tests/test_kubernetes.py $(ARGS)

lint-deploy: $(VENV)/has-test
	promtool check rules deploy/monitoring/alerts.yaml
	promtool test rules deploy/monitoring/alerts.test.yaml
	helm lint --strict deploy/helm/meshmq
	$(BIN)/python -m pytest deploy/tests/test_chart.py deploy/tests/test_dashboard.py $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy
	$(BIN)/python -m tests.stale_narrowing

docs: $(VENV)/has-meshmq
	$(BIN)/python docs/generate_commands.py

bench: $(VENV)/has-meshmq $(COMPILED)/bin/meshmq
	@$(COMPILE)
	$(BIN)/python -m benchmarks --meshmq $(COMPILED)/bin/meshmq $(ARGS)

simulate: $(VENV)/has-test
	$(BIN)/python -m tests.simulator $(ARGS)

differential: $(VENV)/has-test rabbitmq
	$(BIN)/python -m tests.differential $(ARGS)

rabbitmq:
	@.ci/rabbitmq "$(or $(RABBITMQ_PREFIX),build/rabbitmq)"

clean:
	rm -rf $(VENV) build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	rm -rf tests/clients/node_modules

# pip is the last thing that venv installs, so an attempt that failed is made again.
$(BIN)/pip:
	@$(PYTHON) $(IS_RECENT) 2>/dev/null || { \
		echo "MeshMQ needs Python 3.11 or later, and $(PYTHON) is older or missing." \
			"Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.11" >&2; exit 1; }
	@$(PYTHON) -m venv $(VENV) || { \
		echo "$(PYTHON) cannot make a virtual environment." \
			"On Debian or Ubuntu, install python3-venv." >&2; exit 1; }

$(VENV)/has-meshmq: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/has-test $(VENV)/has-containers $(VENV)/has-lint $(VENV)/has-clients: \
		$(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	@touch $@ $(VENV)/has-meshmq

# A second environment, with a wheel of this source. It borrows all else from the first.
$(COMPILED)/bin/meshmq: $(SOURCES) | $(VENV)/has-meshmq
	@echo "Compiling MeshMQ, which takes a minute or two."
	@rm -rf $(COMPILED) build/lib.*
	@$(BIN)/python -m venv --without-pip $(COMPILED)
	@$(BIN)/python $(SITE_PACKAGES) >$$($(COMPILED)/bin/python $(SITE_PACKAGES))/borrowed.pth
	MESHMQ_COMPILE=1 $(BIN)/python -m pip --python $(COMPILED)/bin/python install --quiet \
		--disable-pip-version-check --no-deps --ignore-installed .

tests/clients/node_modules: tests/clients/package.json
	@command -v npm >/dev/null || { echo "These tests need Node.js and npm." >&2; exit 1; }
	cd tests/clients && npm install --no-audit --no-fund --ignore-scripts --loglevel=error
	@touch $@
