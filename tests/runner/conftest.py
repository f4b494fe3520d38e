import logging

import pytest
import torch

from dbs_hf.runner.ops import kernel_selection, linear, packed_weights
from tests import architectures


@pytest.fixture(autouse=True)
def device(request, monkeypatch):
    if not getattr(request.module, "CPU_ONLY", False):
        monkeypatch.setattr(architectures, "DEVICE", request.config.getoption("--device"))
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def force_onednn(monkeypatch):
    """Use the fast kernels and packed weights from the first call, even for the tiny models' layers."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    monkeypatch.setenv(kernel_selection.KERNELS_ENV_VAR, "onednn")
    monkeypatch.setattr(packed_weights, "_entries", type(packed_weights._entries)())


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "dbs_hf")
    return caplog
