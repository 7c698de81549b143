# Every target sets up its own environment. Choose the version with, say, `make test TORCH=2.16.0`.
TORCH ?= 2.13.0
# ExecuTorch 1.6 is built for torch 2.15.0, and 1.5 for 2.14.1.
BACKEND_TORCH := $(if $(filter file,$(origin TORCH)),2.15.0,$(TORCH))
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
# uv takes the newer releases. It is quicker on their gigabytes of CUDA libraries, and minds no cap in pip's settings.
UV := $(filter-out 2.13.% 2.14.%,$(TORCH))
INSTALL := $(if $(UV),$(BIN)/uv pip install --python $(BIN)/python,$(BIN)/pip install) -q torch==$(TORCH)
BACKEND_TESTS := tests/reinplacing/test_executorch.py tests/tracing/test_in_hosts.py \
	$(addprefix tests/end_to_end/test_,backends.py docs.py hosts.py lowering.py patch_is_a_drop_in.py)

.PHONY: demo test test-backends test-executorch-suite test-tvm backends lint bench bench-hosts

demo: $(VENV)/installed
	$(BIN)/refunc demo

test: $(VENV)/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

test-backends: backends
	.venv-$(BACKEND_TORCH)/bin/pytest -q -n auto --maxprocesses 4 $(BACKEND_TESTS) $(ARGS)

# ExecuTorch's own operator tests, with the patch and without. It is too long for CI.
test-executorch-suite: backends
	.venv-$(BACKEND_TORCH)/bin/python tests/benchmarks/executorch_suite.py $(ARGS)

# Models that TVM rejects as they are exported, and the manual's example. It is outside CI.
test-tvm: $(VENV)/with-test $(VENV)/with-tvm
	PYTHONPATH=tests $(BIN)/python tests/benchmarks/tvm_models.py $(ARGS)
	$(BIN)/pytest -q tests/end_to_end/test_docs.py -k TVM

# The import makes a broken install fail, where the tests would skip.
backends:
	$(MAKE) TORCH=$(BACKEND_TORCH) $(addprefix .venv-$(BACKEND_TORCH)/with-,test executorch onnx)
	.venv-$(BACKEND_TORCH)/bin/python -c "import executorch.runtime, onnxruntime, onnxscript"

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q tests/test_structure.py

bench: $(VENV)/with-test
	$(BIN)/python tests/benchmarks/bench.py $(ARGS)

bench-hosts: backends
	.venv-$(BACKEND_TORCH)/bin/python tests/benchmarks/hosts.py $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(if $(UV),$(BIN)/pip install -q uv)
	$(INSTALL) -e .
	touch $@

$(VENV)/with-%: $(VENV)/installed
	$(INSTALL) -e ".[$*]"
	touch $@
