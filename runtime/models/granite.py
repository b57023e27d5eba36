"""IBM's Granite-MoE."""

from typing import Any

from bringup.runtime.architecture import Architecture, AttentionSpec, MoeNames, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Positive, Size

# What transformers and vLLM call the experts once loaded. Only under these names do both find the
# scales of quantised experts.
GATE_UP, DOWN = "block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"

NAMES = MoeNames(
    router="block_sparse_moe.router.layer.weight",
    expert="block_sparse_moe.experts.{expert}.{matrix}.weight",
    fused_gate_up="block_sparse_moe.input_linear.weight",
    fused_down="block_sparse_moe.output_linear.weight",
    fused_quantized=(GATE_UP, DOWN),
)
ALIASES = (
    (GATE_UP, NAMES.fused_gate_up),
    (DOWN, NAMES.fused_down),
    ("block_sparse_moe.router.weight", NAMES.router),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
)


class Granite(Decoder):
    num_hidden_layers: Layers
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    num_local_experts: Size
    intermediate_size: Size
    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def describe(config: dict[str, Any]) -> Architecture:
    model = Granite.model_validate(config)
    head_size = model.head_dim or model.hidden_size // model.num_attention_heads
    attention = AttentionSpec(
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads or model.num_attention_heads,
        head_size=head_size,
        rotary_size=head_size,
        rope_theta=model.theta,
        scale=model.attention_multiplier,
    )
    return Architecture(
        family="granitemoe",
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
        embedding_scale=model.embedding_multiplier,
        residual_scale=model.residual_multiplier,
        logit_scale=1 / model.logits_scaling,
        tied_head=model.tie_word_embeddings,
        aliases=ALIASES,
    )
