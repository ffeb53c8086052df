BIN := .venv/bin
export PATH := $(PATH):$(CURDIR)/.tools/conda/bin
# Without cached bytecode, each of the many processes that the tests start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo test pytest programs lint docs format bench quality replay family layers stress FORCE

help:  ## List the commands
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-8s %s\n", $$1, $$2}' Makefile

install: .venv/.with-train  ## Create .venv with rankd and its training extra

demo: install  ## The whole loop on a simulated news site
	$(BIN)/rankd demo $(ARGS)

test:  ## Install what the tests need, then run the linters and the tests
	$(MAKE) --jobs 2 .venv/.with-dev programs
	$(MAKE) --jobs 2 lint pytest

# Many tests wait for the processes that they start, so three of them at a time keep two cores busy.
pytest: .venv/.with-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

programs:
	.ci/need redis-server prometheus promtool weed chromium

lint: .venv/.with-dev  ## ruff, mypy and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install  ## Write the generated reference pages again
	$(BIN)/python docs/generate.py

format: .venv/.with-dev  ## Format the code
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

PARTS ?= serving training interfaces hourly scale
bench: .venv/.with-bench .tools/zoos .tools/triton  ## Speed beside the peers; about two hours, or PARTS=serving
	.ci/need redis-server wrk
	for part in $(PARTS); do PYTHONPATH=.tools/zoos $(BIN)/python -m benchmarks.$$part $(ARGS) || exit; done

replay: install  ## What each ingredient of the hourly loop adds on EB-NeRD, in DATA=folder
	$(BIN)/python -m benchmarks.replay $(DATA) $(ARGS)

quality: install  ## Test AUC of the examples, with the data sets in DATA=folder
	$(BIN)/python -m benchmarks.quality $(DATA) $(ARGS)

stress: .venv/.with-dev  ## Overload, outages, swaps and kills, on real processes on loopback
	.ci/need redis-server valkey-server
	$(BIN)/python -m benchmarks.stress $(ARGS)

family: .venv/.with-bench  ## The family's tables, with the data sets in DATA=folder; about three hours
	$(BIN)/python -m benchmarks.family $(DATA) $(ARGS)

layers: .venv/.with-bench .tools/zoos  ## Our layers beside three model zoos', with the same weights
	PYTHONPATH=.tools/zoos $(BIN)/python -m benchmarks.layers

.tools/zoos: | .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-deps --target $@ deepctr-torch==0.3.0 fuxictr==2.3.10

# Triton's Python backend has no build for 3.14, and the numpy 1 that it needs has none after 3.12.
TRITON_PYTHON ?= 3.12
.tools/triton: | .venv/.with-bench
	UV_SYSTEM_CERTS=1 $(BIN)/uv venv --no-project --clear --seed --python $(TRITON_PYTHON) $@.new
	$@.new/bin/pip install --quiet nvidia-pytriton==0.7.0 $$($(BIN)/pip freeze | grep ^onnxruntime==)
	mv $@.new $@

# The script always runs, but it changes this file only when it has to create .venv. PYTHON= names the interpreter.
.venv/pyvenv.cfg: FORCE
	@.ci/venv

.venv/.with-%: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/pip install --quiet --no-compile --editable '.[train,$*]'
	@touch $@
