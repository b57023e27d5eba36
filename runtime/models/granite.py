"""IBM's Granite-MoE."""

from typing import Any

from bringup.runtime.architecture import Architecture, AttentionSpec, MoeNames, MoeSpec

NAMES = MoeNames(
    router="block_sparse_moe.router.layer.weight",
    expert="block_sparse_moe.experts.{expert}.{matrix}.weight",
    matrices=("w1", "w3", "w2"),
    fused_gate_up="block_sparse_moe.input_linear.weight",
    fused_down="block_sparse_moe.output_linear.weight",
)


def describe(config: dict[str, Any]) -> Architecture:
    head_size = config["hidden_size"] // config["num_attention_heads"]
    attention = AttentionSpec(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        rotary_size=head_size,
        rope_theta=(config.get("rope_parameters") or config)["rope_theta"],
        scale=config["attention_multiplier"],
    )
    return Architecture(
        family="granitemoe",
        prefix="model",
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        max_length=config["max_position_embeddings"],
        mixers=(attention,) * config["num_hidden_layers"],
        moe=MoeSpec(
            experts=config["num_local_experts"],
            top_k=config["num_experts_per_tok"],
            width=config["intermediate_size"],
            names=NAMES,
        ),
        norm_eps=config["rms_norm_eps"],
        embedding_scale=config["embedding_multiplier"],
        residual_scale=config["residual_multiplier"],
        logit_scale=1 / config["logits_scaling"],
        tied_head=config["tie_word_embeddings"],
    )
