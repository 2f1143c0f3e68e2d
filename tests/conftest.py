import pytest
import torch
from hypothesis import settings

from retouch.engines.fused import compiler

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=120)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "fused"])
def engine(request, monkeypatch):
    """Send even the smallest job to one engine."""
    fused = request.param == "fused"
    monkeypatch.setattr(
        compiler,
        "kernel_for",
        lambda signature, *_: compiler.compiled(signature) if fused else None,
    )
    return request.param
