PYTHON ?= python3
BACKEND ?= jax
DEVICE ?= cpu
JOBS ?= 3
BIN := .venv/bin
BACKENDS := tensorflow jax torch
STACKS := $(shell sed -n 's/^\[\(.*\)\]$$/\1/p' requirements/stacks.toml)
EXTRAS := tensorflow dev examples torch jax plot fast remote
PINNED := requirements/keras.txt $(BACKENDS:%=requirements/%.txt)
TOGETHER := $(MAKE) --no-print-directory --jobs=$(JOBS) --keep-going --output-sync=target

.PHONY: demo test test-full test-rest test-wider stacks extras docs lint bench check-memory
.PHONY: $(BACKENDS:%=test-%) $(BACKENDS:%=rest-%) $(BACKENDS:%=repeats-%)
.PHONY: $(STACKS:%=stack-%) $(EXTRAS:%=extra-%)

ifdef STACK
demo:
	$(PYTHON) tests/installs/stack.py $(STACK) --demo $(BACKEND)
else
demo: .venv/.demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/movielens.py
endif

# The longest jobs start first, so that no core is idle at the end.
test: .venv/.dev
	@$(TOGETHER) $(BACKENDS:%=test-%) lint docs

test-rest: .venv/.dev
	@$(TOGETHER) $(BACKENDS:%=rest-%)

test-wider: .venv/.dev
	@rm -f .venv-stacks/skipped
	@$(TOGETHER) $(BACKENDS:%=repeats-%) $(STACKS:%=stack-%) $(EXTRAS:%=extra-%)
	@test ! -e .venv-stacks/skipped || cat .venv-stacks/skipped

test-full: test
	@$(MAKE) --no-print-directory test-rest
	@$(MAKE) --no-print-directory test-wider

stacks:
	@$(TOGETHER) $(STACKS:%=stack-%)

extras:
	@$(TOGETHER) $(EXTRAS:%=extra-%)

# Most of the tests' time goes into compiling tiny programs, which these flags halve.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
export TALWEG_CACHE_DIR ?= $(CURDIR)/.venv/kernel-cache
test-jax rest-jax repeats-jax: QUICK_XLA += --xla_cpu_use_fusion_emitters=false
test-jax rest-jax repeats-jax: export JAX_COMPILATION_CACHE_DIR := $(CURDIR)/.venv/jax-cache
test-jax rest-jax repeats-jax: export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS := 0.1
# torch's slow tests are the shortest, so they give way.
rest-torch: PRIORITY := nice
PYTEST = KERAS_BACKEND=$* OMP_NUM_THREADS=1 XLA_FLAGS="$(QUICK_XLA)" \
	$(PRIORITY) $(BIN)/pytest -q -p no:cacheprovider --durations=5 $(PYTEST_OPTIONS)

$(BACKENDS:%=test-%): test-%: .venv/.dev
	@echo "== $*"; $(PYTEST) --part quick

$(BACKENDS:%=rest-%): rest-%: .venv/.dev
	@echo "== $*, the rest"; $(PYTEST) --part rest

$(BACKENDS:%=repeats-%): repeats-%: .venv/.dev
	@echo "== $*, the repeats"; $(PYTEST) --part repeats

$(STACKS:%=stack-%): stack-%:
	@$(PYTHON) tests/installs/stack.py $*

$(EXTRAS:%=extra-%): extra-%:
	@$(PYTHON) tests/installs/extra.py $*

# Not --quiet: it hides the warnings that --strict counts, and a broken link would pass.
docs: .venv/.dev
	$(BIN)/mkdocs build --strict

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Python's own allocator would hide the ends of small arrays from Valgrind.
check-memory: .venv/.dev
	PYTHONMALLOC=malloc valgrind --quiet --error-exitcode=1 --undef-value-errors=no \
		--suppressions=tests/support/valgrind.supp $(BIN)/python $(CURDIR)/tests/support/raw_kernels.py

bench: .venv/.dev
	$(BIN)/python -m pip install -q --no-deps -r requirements/fbgemm.txt
	test $(DEVICE) != cpu || $(BIN)/python benchmarks/floor.py
	test $(DEVICE) != cpu || $(BIN)/python benchmarks/huge_pages.py
	test $(DEVICE) != cpu || $(BIN)/python benchmarks/keyed.py
	for run in tables.py "tables.py --variants" dense.py checkpoints.py deltas.py missing.py \
		monitoring.py growth.py; do \
		$(BIN)/python benchmarks/$$run --device $(DEVICE) || exit; done
	test $(DEVICE) != cpu || $(BIN)/python benchmarks/memory.py --rows 400000 4000000
	test $(DEVICE) != cpu || $(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/kills.py
	$(BIN)/python benchmarks/kills.py --incremental

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-%: pyproject.toml requirements/keras.txt requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements/keras.txt -r requirements/$*.txt -e ".[examples,fast]"
	touch $@

# Compiling all of the frameworks' files takes a minute. Those in use are compiled on import.
unexport PYTHONDONTWRITEBYTECODE
.venv/.dev: pyproject.toml $(PINNED) | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile $(PINNED:%=-r %) -e ".[dev,examples]"
	touch $@
