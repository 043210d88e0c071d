PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-oldest

demo: .venv/requirements.installed
	$(BIN)/python train_grpo.py --config configs/demo.yaml

test: .venv/requirements-dev.installed
	$(BIN)/python -m pytest -q

lint: .venv/requirements-dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests that touch Hugging Face's internals, under the oldest transformers that we support.
test-oldest: .venv/requirements-dev.installed
	test -d .venv/oldest || $(BIN)/pip install -q --no-deps --target .venv/oldest transformers==5.17.0 'huggingface-hub<2' 'tokenizers<0.24'
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -m pytest -q tests/test_model.py tests/test_rollout.py tests/test_reward.py tests/test_training.py -k 'not trl and not bcmr'

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: %.txt requirements.txt | $(BIN)/python
	$(BIN)/pip install -q -r $<
	touch $@
