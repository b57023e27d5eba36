"""The text model of Qwen3.5-MoE."""

from typing import Any

from bringup.runtime.architecture import Architecture, AttentionSpec, DeltaNetSpec, MoeSpec


def describe(config: dict[str, Any]) -> Architecture:
    text = config["text_config"]
    rope = text["rope_parameters"]
    attention = AttentionSpec(
        heads=text["num_attention_heads"],
        kv_heads=text["num_key_value_heads"],
        head_size=text["head_dim"],
        # For text, mRoPE's three positions are equal, which leaves ordinary partial RoPE.
        rotary_size=int(text["head_dim"] * rope["partial_rotary_factor"]),
        rope_theta=rope["rope_theta"],
        scale=text["head_dim"] ** -0.5,
        gated=True,
        qk_norm=True,
    )
    delta_net = DeltaNetSpec(
        key_heads=text["linear_num_key_heads"],
        value_heads=text["linear_num_value_heads"],
        head_size=text["linear_key_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )
    return Architecture(
        family="qwen3_5_moe",
        prefix="model.language_model",
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        max_length=text["max_position_embeddings"],
        mixers=tuple(
            attention if kind == "full_attention" else delta_net for kind in text["layer_types"]
        ),
        moe=MoeSpec(
            experts=text["num_experts"],
            top_k=text["num_experts_per_tok"],
            width=text["moe_intermediate_size"],
            shared_width=text["shared_expert_intermediate_size"],
        ),
        norm_eps=text["rms_norm_eps"],
        norm_offset=1.0,
        tied_head=config.get("tie_word_embeddings", False),
    )
