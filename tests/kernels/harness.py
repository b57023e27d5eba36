"""Kernels run for real where there is a GPU, and in Triton's interpreter elsewhere."""

import pytest
import torch

from bringup.kernels.gpu_ops import gpu_ops
from bringup.kernels.table import Table
from bringup.runtime.cache import Capacity
from bringup.runtime.inputs import Shape, decode, encode
from bringup.runtime.request import Request, Sampling
from bringup.runtime.scheduler import Scheduler

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
HALF = torch.bfloat16 if GPU else torch.float16  # the interpreter cannot multiply bf16
DTYPE, TOLERANCE = (HALF, 0.012) if GPU else (torch.float32, 2e-5)
# One E4M3 step is 6%, so a value that rounds the other way costs more than all of bf16's error.
# The interpreter's cast also rounds some values wrongly.
FP8_TOLERANCE = 0.03 if GPU else 0.2
TRITON = gpu_ops(Table())
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def on_gpu(*values):
    """A test case too large for the interpreter."""
    return pytest.param(*values, marks=needs_gpu)


def normal(*shape, dtype=DTYPE, std=1.0):
    return (torch.randn(shape, device=DEVICE) * std).to(dtype)


def assert_rows_close(actual, expected, tolerance=TOLERANCE):
    """Row by row, so that one wrong row cannot hide among many."""
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    errors = (actual.float() - expected.float()).norm(dim=-1)
    worst = (errors / expected.float().norm(dim=-1).clamp(min=1e-20)).max().item()
    assert worst <= tolerance


def batches(lengths, new_tokens, step_tokens, capacity: Capacity):
    """An engine's steps for prompts of these lengths. Every other one is padded, as for a graph."""
    scheduler = Scheduler(capacity, step_tokens)
    for number, length in enumerate(lengths):
        scheduler.add(Request(number, [0] * length, Sampling(new_tokens + number)))
    pages = torch.zeros(capacity.slots + 1, capacity.pages, dtype=torch.int32, device=DEVICE)
    padded = False
    while (plan := scheduler.plan()).rows:
        shape = Shape(*(size + 2 * padded for size in Shape.of(plan)))
        buffer = torch.from_numpy(encode(plan, shape, 1)).to(DEVICE)
        inputs = decode(buffer, shape, pages, shape.rows)
        inputs.note_pages()
        yield inputs.batch
        scheduler.settle(plan.sampled, [0] * len(plan.sampled))
        padded = not padded
