PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# torch is large, so its tests run only with EXTRAS=dev,gpu.
EXTRAS ?= dev

.PHONY: run compile test test-slow test-gpu gpu-wheels lint format docs lock bench chaos check-engines clean

# The demo; with ARGS, a sidecar for a real engine, with a dashboard of its own.
run: $(VENV)/.installed
	@exec $(BIN)/enginewatch $(if $(strip $(ARGS)),run $(if $(findstring --control-url,$(ARGS)),,--dashboard) $(ARGS),demo)

# With PYTHONDONTWRITEBYTECODE set, each program that a test starts would compile the project.
compile: $(VENV)/.installed-$(EXTRAS)
	@$(BIN)/python -m compileall -q agent parsers benchmarks

test: compile
	$(BIN)/python -m pytest -n 3 -m 'not slow and not accuracy' $(ARGS)

# This one compares the speeds of two engines, which other tests would blur.
ALONE := tests/test_real_routing.py

# Long runs, most of them beside real engines and servers.
test-slow: compile
	$(BIN)/python -m pytest -n 4 --dist worksteal -m slow $(or $(ARGS),--ignore $(ALONE))
	$(if $(ARGS),,$(BIN)/python -m pytest $(ALONE))

# For a machine with an NVIDIA GPU, whose PYTHON has PyTorch. docs/guides/test-gpu.md explains it.
test-gpu:
	PYTHON='$(PYTHON)' tests/gpu/run $(ARGS)

# With these, test-gpu needs no network.
gpu-wheels:
	$(PYTHON) -m pip download --quiet -c constraints.txt --dest .tools/wheels --only-binary :all: \
		$(ARGS) . hatchling pip pytest pytest-timeout

lint: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

docs: $(VENV)/.installed
	$(BIN)/python -m docs.generate

# This needs uv. The lock keeps its versions unless you add ARGS=--upgrade.
lock:
	uv pip compile pyproject.toml --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make lock' -o constraints.txt $(ARGS)

# Without ARGS, it begins with the long simulations that check the accuracy of findings and capacity.
bench: compile
	$(if $(ARGS),,$(BIN)/python -m pytest -n 2 -m accuracy)
	$(BIN)/python -m benchmarks $(ARGS)

chaos: $(VENV)/.installed
	$(BIN)/python -m benchmarks.chaos $(ARGS)

# This downloads the newest vLLM and SGLang, of about 300 MB together.
check-engines: $(VENV)/.installed
	$(BIN)/python -m benchmarks.engine_names $(ARGS)

clean:
	rm -rf $(VENV) .tools

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "enginewatch needs Python 3.11 or later; name one with PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@$(BIN)/python -m compileall -q agent parsers
	@touch $@

$(VENV)/.installed-$(EXTRAS): pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[$(EXTRAS)]'
	@touch $@ $(VENV)/.installed
