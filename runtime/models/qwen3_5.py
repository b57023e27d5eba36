"""The text model of Qwen3.5-MoE."""

from typing import Annotated, Any, Literal

from pydantic import Field

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture, AttentionSpec, DeltaNetSpec, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Positive, Settings, Size

PREFIX = "model.language_model"
# transformers saves the text model with or without `language_model`, by where it came from.
ALIASES = tuple(
    (f"model.{name}.", f"{PREFIX}.{name}.") for name in ("layers", "embed_tokens", "norm")
)


class Text(Decoder):
    num_hidden_layers: Layers
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: Size = 4
    num_key_value_heads: Size
    head_dim: Size
    partial_rotary_factor: Positive = 0.25
    attn_output_gate: Literal[True] = True
    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Size
    num_experts: Size
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size
    norm_topk_prob: Literal[True] = True
    mlp_only_layers: list[int] = Field(default=[], max_length=0)
    mtp_num_hidden_layers: Annotated[int, Field(ge=0, le=100)] = 1


class Multimodal(Settings):
    text_config: Text
    tie_word_embeddings: bool = False


def describe(config: dict[str, Any]) -> Architecture:
    model = Multimodal.model_validate(config)
    return _architecture(model.text_config, model.tie_word_embeddings)


def describe_text(config: dict[str, Any]) -> Architecture:
    text = Text.model_validate(config)
    return _architecture(text, text.tie_word_embeddings)


def _architecture(text: Text, tied_head: bool) -> Architecture:
    if text.linear_key_head_dim != text.linear_value_head_dim:
        raise InputError(
            f"config.json: linear_key_head_dim is {text.linear_key_head_dim} and "
            f"linear_value_head_dim is {text.linear_value_head_dim}; only equal sizes are supported"
        )
    rotated = text.rope.partial_rotary_factor or text.partial_rotary_factor
    attention = AttentionSpec(
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_size=text.head_dim,
        # For text, mRoPE's three positions are equal, which leaves ordinary partial RoPE.
        rotary_size=int(text.head_dim * rotated),
        rope_theta=text.theta,
        scale=text.head_dim**-0.5,
        gated=True,
        qk_norm=True,
    )
    delta_net = DeltaNetSpec(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        head_size=text.linear_key_head_dim,
        conv_width=text.linear_conv_kernel_dim,
    )
    return Architecture(
        family="qwen3_5_moe",
        prefix=PREFIX,
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        max_length=text.max_position_embeddings,
        mixers=tuple(attention if full else delta_net for full in _full_attention(text)),
        moe=MoeSpec(
            experts=text.num_experts,
            top_k=text.num_experts_per_tok,
            width=text.moe_intermediate_size,
            shared_width=text.shared_expert_intermediate_size,
        ),
        norm_eps=text.rms_norm_eps,
        norm_offset=1.0,
        tied_head=tied_head,
        aliases=ALIASES,
        unused=("model.visual.", "mtp."),
        draft_layers=tuple(
            (f"mtp.layers.{layer}", attention) for layer in range(text.mtp_num_hidden_layers)
        ),
    )


def _full_attention(text: Text) -> list[bool]:
    layers = text.num_hidden_layers
    if text.layer_types is None:
        return [(layer + 1) % text.full_attention_interval == 0 for layer in range(layers)]
    if len(text.layer_types) != layers:
        raise InputError(
            f"config.json: num_hidden_layers is {layers}, "
            f"but layer_types lists {len(text.layer_types)}"
        )
    return [kind == "full_attention" for kind in text.layer_types]
