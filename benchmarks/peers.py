"""Microseconds that other projects' kernels take. The default device must be the GPU."""

from collections import defaultdict
from functools import partial

import torch
import torch.nn.functional as F
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel

from bringup.kernels.problems import CALLS, draw_routes
from bringup.kernels.timing import microseconds

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
BLOCK = [128, 128]


def vllm_expert_gemms(
    token_counts: list[int], experts: int, top_k: int, hidden: int, width: int
) -> dict[int, float]:
    """The two FP8 GEMMs, with the faster of vLLM's default settings and its shipped table."""
    from vllm.model_executor.layers.fused_moe import fused_moe

    def gemms(tokens: int, config: dict[str, int], layer: list[torch.Tensor]) -> list[partial]:
        routes = draw_routes(torch.ones(experts), tokens, top_k)
        blocks = _sorted_blocks(routes.slots, config["BLOCK_SIZE_M"])
        calls = []
        for is_down, weight in enumerate(layer):
            (_, n, k), rows = weight.shape, tokens * top_k if is_down else tokens
            tensors = _codes(rows, k), weight, torch.empty(tokens, top_k, n, dtype=BF16)
            scales = torch.rand(rows, k // 128), torch.rand(experts, n // 128, k // 128)
            routing = routes.weights, *blocks, bool(is_down), 1 if is_down else top_k
            mode = config, tl.bfloat16, True, *[False] * 4, BLOCK
            kernel = fused_moe.invoke_fused_moe_triton_kernel
            calls.append(partial(kernel, *tensors, *scales, *routing, *mode))
        calls[1]()  # compiles it
        return calls

    shapes = (experts, 2 * width, hidden), (experts, hidden, width)
    layers = [[_codes(*shape) for shape in shapes] for _ in range(CALLS)]
    shipped = fused_moe.get_moe_configs(experts, width, "fp8_w8a8", *BLOCK) or {}
    times = {}
    for tokens in token_counts:
        default = fused_moe.get_default_config(
            tokens, experts, width, hidden, top_k, "fp8_w8a8", BLOCK
        )
        times[tokens] = min(
            2 * microseconds([call for layer in layers for call in gemms(tokens, config, layer)])
            for config in (default, shipped.get(tokens, default))
        )
    return times


def vllm_delta_net_decode(sequences: int, heads: int) -> float:
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent import (
        fused_recurrent_gated_delta_rule_packed_decode as decode,
    )

    widths = (32 + heads) * 128, heads, heads
    qkv, a, b = (torch.randn(sequences, width, dtype=BF16) for width in widths)
    step = partial(decode, qkv, a, b, torch.randn(heads), torch.randn(heads), 128**-0.5)
    out = torch.empty(sequences, 1, heads, 128, dtype=BF16)
    slots = torch.arange(sequences).int() + 1
    states = [torch.randn(sequences + 1, heads, 128, 128) / 10 for _ in range(CALLS)]
    return microseconds([partial(step, state, out, slots, True) for state in states])


def fla_delta_net_prefill(tokens: int, heads: int) -> float:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    qkv = torch.randn(3, 1, tokens, heads, 128, dtype=BF16)
    gates = -torch.rand(1, tokens, heads), torch.rand(1, tokens, heads, dtype=BF16)
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return microseconds([partial(chunk_gated_delta_rule, *qkv, *gates, **options)] * 2)


def sdpa_prefill(tokens: int, heads: int, kv_heads: int, size: int) -> dict[str, float]:
    """By backend. The others are slower, or take no grouped heads."""
    q, k, v = (torch.randn(1, n, tokens, size, dtype=BF16) for n in (heads, kv_heads, kv_heads))
    sdpa = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True, enable_gqa=True)
    times = {}
    for name, backend in (
        ("flash", SDPBackend.FLASH_ATTENTION),
        ("cuDNN", SDPBackend.CUDNN_ATTENTION),
    ):
        with sdpa_kernel(backend):
            times[name] = microseconds([sdpa] * 4)
    return times


def _codes(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=BF16).to(FP8)


def _sorted_blocks(slots: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """Routes in blocks of one expert, padded with their count; each block's expert; the total."""
    by_expert = defaultdict(list)
    for route, expert in enumerate(slots.flatten().tolist()):
        by_expert[expert].append(route)
    routes, owners = [], []
    for expert, own in sorted(by_expert.items()):
        routes += own + [slots.numel()] * (-len(own) % size)
        owners += [expert] * -(-len(own) // size)
    return tuple(torch.tensor(x, dtype=torch.int32) for x in (routes, owners, [len(routes)]))
