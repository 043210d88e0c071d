PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-oldest gpu-check

demo: .venv/requirements.installed
	$(BIN)/python train_grpo.py --config configs/demo.yaml

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

# For whoever has a GPU. It downloads no model, and ends in a table for a bug report.
gpu-check: .venv/requirements-dev.installed
	$(BIN)/python -m bench.gpu_check

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests that touch Hugging Face's internals, under the oldest transformers that we support.
test-oldest: .venv/requirements-dev.installed .venv/oldest/done
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q \
		tests/test_model.py tests/test_rollout.py tests/test_reward.py tests/test_training.py \
		tests/engine/test_compiling.py tests/engine/test_patches.py tests/engine/test_startup.py \
		-k 'not trl and not bcmr and not inductor and not one_rank'

.venv/oldest/done: | $(BIN)/python
	$(BIN)/pip install -q --upgrade --target .venv/oldest transformers==5.17.0
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r $<
	touch $@
