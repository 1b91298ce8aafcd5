PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The last generator whose stubs load on protobuf 3.20, our floor. Later ones check the runtime's version.
GENERATOR := grpcio-tools==1.49.1 "setuptools<80"
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iprotos replaysvc/v1/replay.proto

# Much of the tests' time is spent waiting for processes and disks.
IN_PARALLEL := --numprocesses 3 --dist loadfile

.PHONY: demo test test-system bench lint stubs check-stubs

demo: $(VENV)/.installed-atari
	$(BIN)/replaysvc demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q $(IN_PARALLEL) $(ARGS)

# Needs root. SHORT=1 runs the brief form of every test.
test-system: $(VENV)/.installed-dev
	tests/system/install.sh
	SHORT=$(SHORT) $(BIN)/pytest -q -o addopts= $(if $(SHORT),$(IN_PARALLEL)) tests/system $(ARGS)

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

stubs: .venv-protoc/.installed
	$(PROTOC) --python_out=. --pyi_out=.

check-stubs: .venv-protoc/.installed
	mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/replaysvc/v1 replaysvc/v1

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

.venv-protoc/.installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/python -m pip install --quiet $(GENERATOR)
	touch $@
