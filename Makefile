PYTHON ?= python3
VENV ?= .venv
LOCK ?= requirements/locked.txt
EXTRAS ?= jax,tensorflow,hub
KERAS_BACKEND ?= jax
PYTEST_ARGS ?=
JOBS ?= 2

BIN := $(VENV)/bin
READY := $(VENV)/.ready
INSTALL := $(BIN)/python -m uv pip install --quiet --python $(BIN)/python \
	--constraints $(LOCK) --build-constraints $(LOCK)
RESOLVE := $(BIN)/python -m uv pip compile --quiet --upgrade --universal --no-header --no-annotate \
	pyproject.toml requirements/test.txt --extra cuda --extra tensorflow
SWEEP := sweep-shortcuts \
	$(foreach part,tests hub keras backbones remat,sweep-$(part)-jax sweep-$(part)-tensorflow)

export TF_CPP_MIN_LOG_LEVEL ?= 2
# Tests start many processes, each of which would compile the source of Keras and its backend anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-jax test-tensorflow test-gpu compilers lint docs mutants sweep \
	sweep-shortcuts benchmarks lock
.NOTPARALLEL:

# The TPU compiler comes with the test set-up. It must not look for a cloud metadata server.
export TPU_SKIP_MDS_QUERY = 1

demo: $(READY)
	@KERAS_BACKEND=$(KERAS_BACKEND) $(BIN)/python examples/finetune_gpt2.py $(ARGS)

test: $(READY)
	@$(MAKE) --no-print-directory --keep-going test-jax test-tensorflow

# Some platforms and package indexes have no libtpu. The other tests still run there.
compilers: $(VENV)/.gpu-compiler
	@$(MAKE) --silent $(VENV)/.tpu-compiler 2> $(VENV)/tpu-compiler.log || \
		echo "WARNING: the TPU compiler did not install, so the tests that need it will NOT run." \
			"The cause is in $(VENV)/tpu-compiler.log."

test-jax test-tensorflow: test-%: compilers
	KERAS_BACKEND=$* $(BIN)/python -m pytest -q -p no:cacheprovider \
		--numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-gpu: $(VENV)/.gpu-compiler
	KERAS_BACKEND=jax JAX_PLATFORMS=cuda,cpu $(BIN)/python -m pytest -q -p no:cacheprovider --gpu \
		integration_tests/jax_real_gpu_test.py $(PYTEST_ARGS)

lint: $(READY)
	$(INSTALL) -r requirements/lint.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m integration_tests.boundaries
	$(BIN)/python api_gen.py --check

docs: $(READY)
	$(INSTALL) -r requirements/docs.txt
	$(BIN)/mkdocs build --strict

mutants: $(READY)
	$(BIN)/python -m integration_tests.mutants

sweep: $(READY)
	@$(MAKE) --no-print-directory --keep-going $(SWEEP)

sweep-tests-%:
	$(MAKE) --no-print-directory test-$* PYTEST_ARGS="--slow -m 'not keras_hub' $(PYTEST_ARGS)"

sweep-hub-%:
	$(MAKE) --no-print-directory test-$* PYTEST_ARGS="--slow -m keras_hub $(PYTEST_ARGS)"

sweep-shortcuts:
	KERAS_DIST_CPU_SHORTCUTS=1 $(MAKE) --no-print-directory test-tensorflow

sweep-keras-%: $(READY)
	KERAS_BACKEND=$* $(BIN)/python -m integration_tests.sweep --jobs $(JOBS)

sweep-backbones-%: $(READY)
	KERAS_BACKEND=$* $(BIN)/python -m integration_tests.backbones --jobs $(JOBS)

sweep-remat-%: $(READY)
	KERAS_BACKEND=$* $(BIN)/python -m integration_tests.backbones --remat --jobs $(JOBS)

benchmarks: compilers
	for name in gpu large_models post_training generation small_gpus small_models pipelines \
		long_context experts padding search lean_step compile_time \
		dry_run_memory jax_overhead tensorflow_speed fully_sharded checkpoints long_job \
		$$(test -e $(VENV)/.tpu-compiler && echo planning_time tpu planner); do \
		$(BIN)/python -m benchmarks.$$name || exit 1; \
	done

# Every package of the two test environments is pinned, so that no new release can change them.
lock: $(READY)
	$(RESOLVE) --python-version 3.11 --extra hub requirements/lint.txt requirements/docs.txt \
		--output-file requirements/locked.txt
	$(RESOLVE) --python-version 3.14 --output-file requirements/locked-newest.txt

# Made anew, since one that another Python made would mix the two.
$(READY): pyproject.toml requirements/test.txt $(LOCK)
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) uv
	$(INSTALL) -e '.[$(EXTRAS)]' -r requirements/test.txt
	touch $@

$(VENV)/.gpu-compiler: $(READY)
	$(INSTALL) -e '.[cuda]'
	touch $@

$(VENV)/.tpu-compiler: $(READY)
	$(INSTALL) -e '.[tpu]'
	touch $@
