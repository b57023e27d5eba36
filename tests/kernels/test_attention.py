import pytest
import torch

from bringup.kernels.attention import Heads, KvCache
from bringup.kernels.norm import Norm
from bringup.kernels.ops import REFERENCE
from bringup.kernels.sizes import PAGE
from bringup.runtime.cache import Capacity
from tests.kernels.harness import (
    DEVICE,
    DTYPE,
    TRITON,
    assert_outputs_close,
    batches,
    normal,
    on_gpu,
)

SHORT, LONG = ([1, 66], 2, 40), ([1, 63, 64, 65, 3000, 200, 17, 700], 12, 1000)


@pytest.mark.parametrize(
    ("count", "kv_heads", "size", "pairs", "gated", "window", "workload"),
    [
        (3, 1, 256, 4, True, None, SHORT),
        (2, 2, 16, 8, False, None, SHORT),
        (2, 1, 16, 8, False, 70, ([1, 68, 150], 3, 90)),
        on_gpu(16, 2, 256, 32, True, None, LONG),  # Qwen3.5-35B
        on_gpu(32, 2, 256, 32, True, None, LONG),  # Qwen3.5-397B
        on_gpu(16, 8, 64, 32, False, None, LONG),  # Granite
        on_gpu(64, 8, 64, 32, False, 128, LONG),  # gpt-oss
    ],
)
def test_triton_matches_the_reference(count, kv_heads, size, pairs, gated, window, workload):
    capacity = Capacity(slots=5, pages=80)
    angles = normal(4096, pairs, dtype=torch.float32)
    norms = tuple(Norm(1 + normal(size, dtype=torch.float32, std=0.3), 1e-6) for _ in "qk")
    rotary = torch.stack((angles.cos(), angles.sin()), dim=1)
    sinks = normal(count, std=2).float() if window else None
    heads = Heads(count, size**-0.5, gated, rotary, norms if gated else None, True, sinks, window)
    shape = (2, kv_heads, capacity.pages, PAGE, size)
    ours, theirs = (
        KvCache(*torch.full(shape, torch.nan, dtype=DTYPE, device=DEVICE)) for _ in range(2)
    )
    for batch in batches(*workload, capacity):
        qkv, live = (
            normal(len(batch.slots), (count * (1 + gated) + 2 * kv_heads) * size),
            batch.slots >= 0,
        )
        assert_outputs_close(
            TRITON.attention(qkv, heads, ours, batch),
            REFERENCE.attention(qkv, heads, theirs, batch),
            live,
        )


@pytest.mark.parametrize(
    ("count", "size", "value_size", "workload"),
    [(3, 16, 32, SHORT), (64, 16, 32, ([1, 5], 2, 4)), on_gpu(128, 64, 512, LONG)],
)
def test_triton_matches_the_reference_on_a_latent_cache(count, size, value_size, workload):
    capacity = Capacity(slots=5, pages=80)
    angles = normal(4096, size // 2, dtype=torch.float32)
    rotary = torch.stack((angles.cos(), angles.sin()), dim=1)
    heads = Heads(count, (size + value_size) ** -0.5, False, rotary, None)
    shapes = [(1, capacity.pages, PAGE, each) for each in (size, value_size)]
    ours, theirs = (
        KvCache(*(torch.full(shape, torch.nan, dtype=DTYPE, device=DEVICE) for shape in shapes))
        for _ in range(2)
    )
    for batch in batches(*workload, capacity):
        qkv = normal(len(batch.slots), (count + 1) * size + value_size)
        latent = normal(len(qkv), count, value_size)
        assert_outputs_close(
            TRITON.attention(qkv, heads, ours, batch, latent),
            REFERENCE.attention(qkv, heads, theirs, batch, latent),
            batch.slots >= 0,
        )
