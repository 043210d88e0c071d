import functools
import os

import pytest
import torch
from helpers import write_data
from random_models import save_random_model

from engine.graphs import WORKSPACE
from engine.switches import ON

os.environ["HF_HUB_OFFLINE"] = "1"  # for the commands that the tests start
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton then runs its kernels in NumPy
torch.set_num_threads(1)  # tiny models gain nothing from more


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by family."""
    return functools.cache(lambda family: save_random_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"), 5)


@pytest.fixture(scope="session")
def held_out(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("held_out"), 5, "other")


@pytest.fixture(autouse=True)
def engine_as_at_start():
    """The start-up check turns mechanisms off for the whole process."""
    before = dict(ON)
    yield
    ON.update(before)
    WORKSPACE.clear()


@pytest.fixture
def flags(tiny, data, tmp_path):
    """The flags of a quick run whose groups have unequal lengths and rewards."""

    def build(**changes):
        settings = {
            "policy": tiny("qwen2_5_vl"),
            "scorer": tiny("qwen2"),
            "train_data": data,
            "out": tmp_path / "run",
            "reward": "mcq + tests/helpers.py:vowels",
            "check_scorer": False,
            "precision": "fp32",
            "steps": 2,
            "images_per_step": 2,
            "group_size": 3,
            "max_new_tokens": 8,
            "max_image_tokens": 16,
            "lr": 1e-3,
            "warmup_steps": 0,
            "schedule": "constant",
        }
        return [part for name, value in (settings | changes).items() for part in (f"--{name}", str(value))]

    return build
