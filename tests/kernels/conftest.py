import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def boolean_masks(monkeypatch):
    """The interpreter widens a scalar comparison to its operands' type, and then rejects it."""
    splat = InterpreterBuilder.create_splat

    def keeping_booleans(builder, kind, scalar):
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(builder, kind, scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_splat", keeping_booleans)
