"""OpenAI's gpt-oss."""

from dataclasses import replace
from typing import Any, Literal

from bringup.errors import InputError
from bringup.runtime.architecture import Architecture, AttentionSpec, MoeNames, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Positive, Size, YarnRope


class GptOss(Decoder):
    num_hidden_layers: Layers
    num_key_value_heads: Size
    head_dim: Size
    num_local_experts: Size
    intermediate_size: Size
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    sliding_window: Size = 128
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0
    attention_bias: bool = True  # type: ignore[assignment]
    rms_norm_eps: Positive = 1e-5
    rope_parameters: YarnRope | None = None
    rope_scaling: YarnRope | None = None
    rope_theta: Positive = 150_000.0


def describe(config: dict[str, Any]) -> Architecture:
    model = GptOss.model_validate(config)
    layers, rope = model.num_hidden_layers, model.rope_scaling or model.rope_parameters
    listed = [kind == "sliding_attention" for kind in model.layer_types or ()]
    slides = listed or [layer % 2 == 0 for layer in range(layers)]
    if len(slides) != layers:
        raise InputError(f"config.json: layer_types lists {len(slides)} of {layers} layers")
    if rope is None:
        raise InputError("config.json: rope_parameters is missing")
    full = AttentionSpec(
        heads=model.num_attention_heads,
        kv_heads=model.num_key_value_heads,
        head_size=model.head_dim,
        rotary_size=model.head_dim,
        rope_theta=model.theta,
        scale=model.head_dim**-0.5,
        yarn=rope.yarn,
        biased=model.attention_bias,
        sinks=True,
    )
    sliding = replace(full, window=model.sliding_window)
    return Architecture(
        family="gpt_oss",
        prefix="model",
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_length=model.max_position_embeddings,
        mixers=tuple(sliding if slide else full for slide in slides),
        moe=MoeSpec(
            experts=model.num_local_experts,
            top_k=model.num_experts_per_tok,
            width=model.intermediate_size,
            names=MoeNames(router="mlp.router.weight", interleaved=True),
            biased=True,
            clamp=(model.swiglu_alpha, model.swiglu_limit),
        ),
        norm_eps=model.rms_norm_eps,
        tied_head=model.tie_word_embeddings,
    )
