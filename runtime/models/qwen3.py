"""Qwen3-MoE."""

from typing import Any, Literal

from pydantic import AliasChoices, Field

from bringup.runtime.architecture import Architecture, AttentionSpec, MoeNames, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Size


class Qwen3(Decoder):
    num_hidden_layers: Layers
    num_key_value_heads: Size
    head_dim: Size | None = None
    num_experts: Size = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    moe_intermediate_size: Size
    norm_topk_prob: Literal[True]
    use_sliding_window: Literal[False] = False
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: list[int] = Field(default=[], max_length=0)


def describe(config: dict[str, Any]) -> Architecture:
    model = Qwen3.model_validate(config)
    head_size = model.head_dim or model.hidden_size // model.num_attention_heads
    attention = AttentionSpec(
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads,
        head_size=head_size,
        rotary_size=head_size,
        rope_theta=model.theta,
        scale=max(head_size, 1) ** -0.5,
        qk_norm=True,
    )
    return Architecture(
        family="qwen3_moe",
        prefix="model",
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_length=model.max_position_embeddings,
        mixers=(attention,) * model.num_hidden_layers,
        moe=MoeSpec(
            model.num_experts,
            model.num_experts_per_tok,
            model.moe_intermediate_size,
            names=MoeNames(fused_in_bf16=False),
        ),
        norm_eps=model.rms_norm_eps,
        tied_head=model.tie_word_embeddings,
    )
