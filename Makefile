PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLER ?= $(BIN)/python -m pip install --no-compile
INSTALL := $(INSTALLER) --quiet --constraint constraints.txt

# Modules are compiled when first used, and only once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-fleet test-tools test-upgrade test-wheel lint bench clean

# Flags for the service go in ARGS: make serve ARGS="--port 9000"
serve: $(VENV)/.runtime
	$(BIN)/trtcache serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal

# Needs Temporal's CLI and SeaweedFS on PATH, which the tests start on loopback. .ci/run shows how to install them.
test-fleet: $(VENV)/.dev
	$(BIN)/pytest -m fleet tests/fleet --numprocesses 2 --dist loadgroup

# Needs cosign, skopeo and docker-registry on PATH, and skips what lacks one. .ci/run shows how to install them.
test-tools: $(VENV)/.dev
	$(BIN)/pytest -m tools tests/test_other_tools.py

# Installs the full wheel and the light install in new environments, and uses them.
test-wheel: $(VENV)/.dev
	$(BIN)/pytest -m wheel tests/test_wheel.py

# Rebuilds engines of TensorRT-RTX 1.6 with 1.7. The older release takes 230 MB in a folder of its own.
OLD_TENSORRT := $(VENV)/tensorrt-rtx-1.6
test-upgrade: $(VENV)/.dev $(OLD_TENSORRT)/.installed
	OLD_TENSORRT=$(OLD_TENSORRT) $(BIN)/pytest -m upgrade tests/test_upgrade.py

$(OLD_TENSORRT)/.installed: | $(VENV)/.dev
	$(INSTALLER) --quiet --no-deps --target $(@D) \
		$(addsuffix ==1.6.1.120,tensorrt-rtx tensorrt-rtx-cu13 tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs)
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports

# Needs nginx, wrk, curl and weed. To measure single rows, run one of the scripts with --rows.
bench: $(VENV)/.dev
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python benchmarks/rollout.py
	$(BIN)/python benchmarks/bucket.py
	$(BIN)/python benchmarks/service.py $(ARGS)

clean:
	rm -rf $(VENV) dist

# Debian and Ubuntu ship Python without ensurepip; there the system's pip fills the environment.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("trtcache needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV) || ($(PYTHON) -m venv --without-pip $(VENV) && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip)

$(VENV)/.runtime: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[dev,fleet]'
	touch $@ $(VENV)/.runtime
