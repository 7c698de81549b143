# Every target sets up its own environment. Choose the version with, say, `make test TORCH=2.14.1`.
TORCH ?= 2.13.0
PYTHON ?= python3
VENV := .venv-$(TORCH)
BIN := $(VENV)/bin
BACKEND_TESTS := tests/reinplacing/test_executorch.py $(addprefix tests/end_to_end/test_,backends.py docs.py lowering.py)

.PHONY: demo test test-backends lint bench

demo: $(VENV)/installed
	$(BIN)/refunc demo

test: $(VENV)/with-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

# ExecuTorch 1.5 is built for torch 2.14. The import makes a broken install fail, where the tests would skip.
test-backends: BIN := .venv-2.14.1/bin
test-backends:
	$(MAKE) TORCH=2.14.1 $(addprefix .venv-2.14.1/with-,test executorch onnx)
	$(BIN)/python -c "import executorch.runtime, onnxruntime, onnxscript"
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(BACKEND_TESTS) $(ARGS)

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest -q tests/test_structure.py

bench: $(VENV)/with-test
	$(BIN)/python tests/benchmarks/bench.py $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==$(TORCH) -e .
	touch $@

$(VENV)/with-%: $(VENV)/installed
	$(BIN)/pip install -q torch==$(TORCH) -e ".[$*]"
	touch $@
