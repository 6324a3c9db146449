PYTHON ?= python3
BACKEND ?= jax
JOBS ?= 2
BIN := .venv/bin
BACKENDS := torch tensorflow jax

.PHONY: demo test lint bench check-install $(BACKENDS:%=test-%)

demo: .venv/.demo-$(BACKEND)
	KERAS_BACKEND=$(BACKEND) $(BIN)/python examples/movielens.py

test: lint check-install
	$(MAKE) --jobs=$(JOBS) --keep-going $(BACKENDS:%=test-%)

# Most of the tests' time goes into compiling tiny programs, which these flags halve.
QUICK_XLA := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	--xla_cpu_parallel_codegen_split_count=1
test-jax: QUICK_XLA += --xla_cpu_use_fusion_emitters=false

# Each back end's report is printed whole, once it has finished.
$(BACKENDS:%=test-%): test-%: .venv/.dev
	@KERAS_BACKEND=$* OMP_NUM_THREADS=1 XLA_FLAGS="$(QUICK_XLA)" \
		$(BIN)/pytest -q -p no:cacheprovider > .venv/$*.log 2>&1; \
	status=$$?; echo "== $*"; cat .venv/$*.log; exit $$status

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-install: .venv/.dev
	$(BIN)/python tests/check_install.py

bench: .venv/.dev
	$(BIN)/python benchmarks/tables.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/missing.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-%: pyproject.toml requirements/%.txt | $(BIN)/python
	$(BIN)/python -m pip install -r requirements/$*.txt -e ".[examples]"
	touch $@

.venv/.dev: pyproject.toml $(BACKENDS:%=requirements/%.txt) | $(BIN)/python
	$(BIN)/python -m pip install -q $(BACKENDS:%=-r requirements/%.txt) -e ".[dev,examples]"
	touch $@
