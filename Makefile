PYTHON ?= $(if $(filter Windows_NT,$(OS)),python,python3)
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PEERS := .venv-peers

.PHONY: help demo docs test test-long lint test-simulators test-ray test-packaging test-compat test-windows test-arm bench bench-peers

help:  ## list these commands
	@grep -E '^[a-z-]+:.*##' Makefile | sed -E 's/:.*## /\t/' | expand -t 18

demo: $(VENV)/.core  ## train PPO on CartPole while workers segfault
	$(BIN)/safevec demo

test: $(VENV)/.dev  ## the test suite
	$(BIN)/pytest -n 2 -q

test-long: $(VENV)/.dev  ## the slow tests: examples that learn, and every kind of fault in every place
	$(BIN)/pytest -n 2 -q -m long

lint: $(VENV)/.dev  ## ruff and mypy
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs  ## the manual as a site, in site/; a broken link fails
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test-simulators: $(VENV)/.dev $(VENV)/.simulators $(VENV)/.unity $(VENV)/.openmp  ## real simulators, and the recipes for other libraries
	$(BIN)/pytest -n 2 -q -m simulators

test-ray: $(VENV)/.dev $(VENV)/.ray  ## a two-node Ray cluster, in a network namespace with loopback alone
	scripts/loopback-only $(BIN)/pytest -q -m ray

test-packaging: $(VENV)/.dev  ## wheel, sdist and git URL, each in an empty environment
	$(BIN)/pytest -q -m packaging

test-compat:  ## Python 3.10 with the oldest dependencies, conda-forge's, 3.14, and free-threaded 3.14
	scripts/test-compat

test-windows:  ## every test that applies, on Windows' Python under wine
	scripts/test-windows -m 'not simulators and not ray and not packaging'

test-arm:  ## a job through faults, on ARM's Python under qemu
	scripts/test-arm

bench: $(VENV)/.bench  ## the speed, start and scaling benchmarks, into results/
	$(BIN)/python -m benchmarks

bench-peers: $(VENV)/.bench  ## add EnvPool, PufferLib and AgileRL to the benchmarks
	scripts/install-peers $(PYTHON) $(PEERS) $(BIN)/python

# torch goes first, so that the pinned build satisfies everything after it.
$(VENV)/.core: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q safevec tests
	touch $@

$(VENV)/.dev $(VENV)/.docs $(VENV)/.bench $(VENV)/.simulators $(VENV)/.ray: $(VENV)/.%: $(VENV)/.core
	$(BIN)/pip install -q -e '.[$*]'
	touch $@

# mlagents-envs pins old versions of Python, numpy and protobuf, so it gets a folder of its own.
$(VENV)/.unity: $(VENV)/.core
	$(BIN)/pip install -q --upgrade --target $(VENV)/unity --no-deps --ignore-requires-python \
		mlagents-envs==1.1.0 protobuf==3.20.3 pettingzoo==1.15.0
	$(BIN)/pip install -q grpcio pyyaml
	touch $@

# Intel's OpenMP runtime, out of everyone's way, for the doctor's test of a real clash.
$(VENV)/.openmp: $(VENV)/.core
	$(BIN)/pip install -q --prefix $(VENV)/openmp --no-deps --ignore-installed intel-openmp
	touch $@
