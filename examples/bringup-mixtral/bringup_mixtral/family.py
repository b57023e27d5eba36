"""Mistral AI's Mixtral."""

from typing import Any

from bringup.runtime.architecture import Architecture, AttentionSpec, MoeNames, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Positive, Size

NAMES = MoeNames(
    router="block_sparse_moe.gate.weight",
    expert="block_sparse_moe.experts.{expert}.{matrix}.weight",
    matrices=("w1", "w3", "w2"),  # gate, up, down
    fused_in_bf16=False,
)


class Mixtral(Decoder):
    num_hidden_layers: Layers
    num_key_value_heads: Size
    head_dim: Size | None = None
    num_local_experts: Size
    intermediate_size: Size
    sliding_window: Size | None = None
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1_000_000.0


def describe(config: dict[str, Any]) -> Architecture:
    model = Mixtral.model_validate(config)
    head_size = model.head_dim or model.hidden_size // model.num_attention_heads
    attention = AttentionSpec(
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads,
        head_size=head_size,
        rotary_size=head_size,
        rope_theta=model.theta,
        scale=head_size**-0.5,
        window=model.sliding_window,
    )
    return Architecture(
        family="mixtral",
        prefix="model",
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_length=model.max_position_embeddings,
        mixers=(attention,) * model.num_hidden_layers,
        moe=MoeSpec(
            experts=model.num_local_experts,
            top_k=model.num_experts_per_tok,
            width=model.intermediate_size,
            names=NAMES,
        ),
        norm_eps=model.rms_norm_eps,
        tied_head=model.tie_word_embeddings,
    )
