PYTHON ?= python3
VENV ?= .venv
VERSIONS ?= requirements/keras-hub.txt
KERAS_BACKEND ?= jax
PYTEST_ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.ready

export TF_CPP_MIN_LOG_LEVEL ?= 2
# Tests start many processes, each of which would compile the source of Keras and its backend anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-jax test-tensorflow try-tpu-compiler lint sweep benchmarks

# The TPU compiler comes with the test set-up. It must not look for a cloud metadata server.
demo test-jax test-tensorflow sweep benchmarks: export TPU_SKIP_MDS_QUERY = 1

demo: $(READY)
	KERAS_BACKEND=$(KERAS_BACKEND) $(BIN)/python examples/finetune_gpt2.py $(ARGS)

test: $(READY)
	$(MAKE) --no-print-directory --jobs=2 --keep-going test-jax test-tensorflow

# Some platforms and package indexes have no libtpu. The other tests still run there.
try-tpu-compiler: $(READY)
	@$(MAKE) --no-print-directory $(VENV)/.tpu-compiler || \
		echo "WARNING: the TPU compiler did not install, so the tests that need it will NOT run."

test-jax test-tensorflow: test-%: try-tpu-compiler
	@echo "Testing on $*. The output is in $(VENV)/$*.log until it ends."
	@KERAS_BACKEND=$* $(BIN)/python -m pytest -q -p no:cacheprovider $(PYTEST_ARGS) \
		> $(VENV)/$*.log 2>&1; status=$$?; cat $(VENV)/$*.log; exit $$status

lint: $(READY)
	$(BIN)/python -m uv pip install --quiet --python $(BIN)/python -r requirements/lint.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python api_gen.py --check

sweep: $(READY) $(VENV)/.tpu-compiler
	$(MAKE) --no-print-directory test PYTEST_ARGS=--thorough
	for backend in tensorflow jax; do for suite in sweep backbones; do \
		KERAS_BACKEND=$$backend $(BIN)/python -m integration_tests.$$suite --jobs 2 || exit 1; \
	done; done

benchmarks: $(READY) $(VENV)/.tpu-compiler
	for name in jax_overhead tensorflow_speed fully_sharded checkpoints planning_time dry_run_memory tpu planner; do \
		$(BIN)/python -m benchmarks.$$name || exit 1; \
	done

$(READY): pyproject.toml requirements/test.txt $(VERSIONS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/python -m uv pip install --quiet --python $(BIN)/python \
		-e '.[jax,tensorflow]' -r requirements/test.txt -r $(VERSIONS)
	touch $@

$(VENV)/.tpu-compiler: $(READY)
	$(BIN)/python -m uv pip install --quiet --python $(BIN)/python -e '.[tpu]' -r $(VERSIONS)
	touch $@
