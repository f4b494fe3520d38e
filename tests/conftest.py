import os

import pytest
import torch
import transformers as hf

import dbs_hf
from tests.emulation.device import register_device

pytest_plugins = ["tests.quick"]


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device for tests/runner: cpu, emulated or cuda")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # a worker of `pytest -n` shares the cores with the others
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if config.getoption("--device") == "emulated":
        register_device()


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and item.config.getoption("--device") == "cpu":
        pytest.skip("needs --device; test_emulated_device.py runs it on the emulated one")


@pytest.fixture(scope="session")
def t5_small():
    """Return the pretrained model, with `dbs_hf.enable` applied, and its tokenizer."""
    name = "google-t5/t5-small"
    return dbs_hf.enable(hf.AutoModelForSeq2SeqLM.from_pretrained(name)), hf.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    return dbs_hf.enable(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)), tokenizer
