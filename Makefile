PYTHON ?= python3
# cuda where the driver lists a GPU, and cpu otherwise. Override it with `make run EXTRA=cpu`.
EXTRA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo cuda || echo cpu)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := pytest --numprocesses 2 --dist loadfile
QUICK := aten backend program results store inputs worker test_registry.py ci/test_compare.py oracle/test_reasons.py
# What uses the libraries that the quick tests leave out.
LIBRARY_TESTS := sources/test_formats.py sources/test_hub.py sources/test_opinfo.py capture/test_capture_context.py \
	cli/test_usage.py report/test_page.py
LOWEST := .venv-lowest/bin
INSTALL_LOWEST := $(LOWEST)/uv pip install --python $(LOWEST)/python --resolution lowest-direct --requirements pyproject.toml

.PHONY: run quick test lint install dev bugs gpu-check lowest clean

run: install
	$(BIN)/difftest run --backends eager,inductor,xla,onnxruntime --traces traces/models.csv --limit 12 --fail-on none

test: .venv/.dev-$(EXTRA)
	$(BIN)/python -m $(PYTEST)

# What starts no compiler and no browser.
quick: .venv/.dev-$(EXTRA)
	$(BIN)/python -m $(PYTEST) $(addprefix tests/,$(QUICK))

lint: .venv/.dev-$(EXTRA)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed-$(EXTRA)

dev: .venv/.dev-$(EXTRA)

# Checks that the bugs of difftest/bugs are still there. `make bugs ARGS="'tvm/*'"` checks some.
bugs: dev
	$(BIN)/python benchmarks/bugs.py $(ARGS)

# Installs nothing, so it works offline: without .venv it uses the libraries that $(PYTHON) has.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) .ci/gpu_check.py $(ARGS)

# Tests the lowest versions that pyproject.toml allows. The cpu extra comes second, because JAX asks for a later NumPy.
lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/pip install --quiet uv
	$(INSTALL_LOWEST) --editable .
	$(LOWEST)/pip install --quiet pytest pytest-xdist hypothesis playwright
	$(LOWEST)/python -m $(PYTEST) $(addprefix tests/,$(filter-out worker,$(QUICK)) $(LIBRARY_TESTS))
	$(INSTALL_LOWEST) --extra cpu
	$(LOWEST)/python -m $(PYTEST) tests/worker
	$(LOWEST)/python .ci/gpu_check.py --device cpu --part inductor --part xla --part onnxruntime --part check

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The two ONNX Runtime wheels overwrite each other's files, so both go before either is installed.
.venv/.installed-$(EXTRA): pyproject.toml constraints.txt | $(BIN)/python
	rm -f .venv/.installed-* .venv/.dev-*
	@$(BIN)/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu 2>/dev/null
	$(INSTALL) --editable '.[$(EXTRA)]'
	touch $@

.venv/.dev-$(EXTRA): .venv/.installed-$(EXTRA)
	$(INSTALL) --editable '.[$(EXTRA),openvino,iree,tvm,dev]'
	touch $@

clean:
	rm -rf .venv .venv-lowest build dist *.egg-info
