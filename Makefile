PYTHON ?= python3
BACKEND ?= jax
DEVICE ?= cpu
JOBS ?= 3
BIN := .venv/bin
BACKENDS := torch tensorflow jax

.PHONY: demo test test-oldest docs lint bench check-install $(BACKENDS:%=test-%)

demo: .venv/.demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/movielens.py

# The longest jobs start first, so that no core is idle at the end.
test: .venv/.dev
	$(MAKE) --jobs=$(JOBS) --keep-going test-tensorflow test-jax lint docs check-install test-torch

# Most of the tests' time goes into compiling tiny programs, which these flags halve.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
test-jax: QUICK_XLA += --xla_cpu_use_fusion_emitters=false
test-jax: export JAX_COMPILATION_CACHE_DIR := $(CURDIR)/.venv/jax-cache
test-jax: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0.1

# Each back end's report is printed whole, once it has finished.
$(BACKENDS:%=test-%): test-%: .venv/.dev
	@KERAS_BACKEND=$* OMP_NUM_THREADS=1 XLA_FLAGS="$(QUICK_XLA)" \
		$(BIN)/pytest -q -p no:cacheprovider > .venv/$*.log 2>&1; \
	status=$$?; echo "== $*"; cat .venv/$*.log; exit $$status

# The same tests, with the oldest Keras that pyproject.toml admits ahead of the pinned one.
OLDEST := $(shell sed -n 's/.*"keras>=\([0-9.]*\).*/\1/p' pyproject.toml)
test-oldest: .venv/.dev
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .venv/oldest "keras==$(OLDEST)"
	PYTHONPATH=$(CURDIR)/.venv/oldest $(MAKE) --jobs=$(JOBS) --keep-going $(BACKENDS:%=test-%)

docs: .venv/.dev
	$(BIN)/mkdocs build --quiet --strict

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-install: .venv/.dev
	$(BIN)/python tests/check_install.py

bench: .venv/.dev
	for run in tables.py "tables.py --variants" dense.py checkpoints.py missing.py; do \
		$(BIN)/python benchmarks/$$run --device $(DEVICE) || exit; done
	$(BIN)/python benchmarks/kills.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-%: pyproject.toml requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements/$*.txt -e ".[examples]"
	touch $@

.venv/.dev: pyproject.toml $(BACKENDS:%=requirements/%.txt) | $(BIN)/python
	$(BIN)/python -m pip install -q $(BACKENDS:%=-r requirements/%.txt) -e ".[dev,examples]"
	touch $@
