PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Without compiled bytecode, each of the many processes that the tests start would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: demo test lint bench gpu wheels

demo: $(VENV)/.transformers
	$(BIN)/tierkv demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.test
	$(BIN)/python -m benchmarks $(ARGS)

# Downloads nothing. It uses $(VENV) if that exists, and else the packages that $(PYTHON) has.
GPU_PYTHON = $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu: export PYTHONPATH := build/gpu-site
gpu:
	$(if $(wildcard wheels/*.whl),$(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target build/gpu-site wheels/*.whl)
	$(GPU_PYTHON) -m benchmarks.gpu_copy --check
	$(GPU_PYTHON) -m pytest -m gpu -o addopts= tests/gpu tests/store/test_contract.py $(ARGS)
	$(GPU_PYTHON) -m benchmarks.gpu_copy

# For a GPU machine with no network.
PYTHON_VERSION ?= 3.12
wheels: | $(BIN)/python
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --python-version $(PYTHON_VERSION) --dest wheels lmdb xxhash zstandard

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@
