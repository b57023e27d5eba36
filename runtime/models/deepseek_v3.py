"""DeepSeek-V3."""

from typing import Annotated, Any, Literal

from pydantic import Field

from bringup.runtime.architecture import Architecture, ExpertGroups, LatentSpec, MoeNames, MoeSpec
from bringup.runtime.models.settings import Decoder, Layers, Positive, Rope, Size, YarnRope

Count = Annotated[int, Field(ge=0, le=10_000)]
NAMES = MoeNames(fused_in_bf16=False, shared="mlp.shared_experts.{matrix}.weight", shared_gate=None)


class DeepseekV3(Decoder):
    num_hidden_layers: Layers
    first_k_dense_replace: Count
    num_nextn_predict_layers: Count = 1
    q_lora_rank: Size
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    intermediate_size: Size
    moe_intermediate_size: Size
    n_routed_experts: Size
    n_shared_experts: Count
    n_group: Size
    topk_group: Size
    routed_scaling_factor: Positive
    norm_topk_prob: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    rope_interleave: Literal[True] = True
    rope_parameters: YarnRope | Rope | None = None
    rope_scaling: YarnRope | Rope | None = None


def describe(config: dict[str, Any]) -> Architecture:
    model = DeepseekV3.model_validate(config)
    scale, yarn = (model.qk_nope_head_dim + model.qk_rope_head_dim) ** -0.5, None
    if isinstance(rope := model.rope, YarnRope):
        scale, yarn = scale * rope.gain(rope.mscale_all_dim or 0) ** 2, rope.yarn
    attention = LatentSpec(
        heads=model.num_attention_heads,
        query_rank=model.q_lora_rank,
        latent_size=model.kv_lora_rank,
        plain_size=model.qk_nope_head_dim,
        rotary_size=model.qk_rope_head_dim,
        value_size=model.v_head_dim,
        rope_theta=model.theta,
        scale=scale,
        yarn=yarn,
    )
    layers = model.num_hidden_layers
    drafts = [f"model.layers.{layers + n}" for n in range(model.num_nextn_predict_layers)]
    return Architecture(
        family="deepseek_v3",
        prefix="model",
        vocab_size=model.vocab_size,
        hidden_size=model.hidden_size,
        max_length=model.max_position_embeddings,
        mixers=(attention,) * layers,
        moe=MoeSpec(
            experts=model.n_routed_experts,
            top_k=model.num_experts_per_tok,
            width=model.moe_intermediate_size,
            shared_width=model.moe_intermediate_size * model.n_shared_experts,
            names=NAMES,
            groups=ExpertGroups(model.n_group, model.topk_group, model.routed_scaling_factor),
        ),
        norm_eps=model.rms_norm_eps,
        tied_head=model.tie_word_embeddings,
        unused=tuple(f"{name}." for name in drafts),
        draft_layers=tuple((name, attention) for name in drafts),
        dense_layers=model.first_k_dense_replace,
        dense_width=model.intermediate_size,
    )
