"""What a model is made of: its sizes, and the name and shape of each weight. Imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from bringup.errors import InputError

Kind = Literal["embedding", "head", "norm", "gate", "bias", "projection", "expert"]
QUANTIZABLE = ("projection", "expert")  # a recipe gives these a format; the rest stay as stored


class FusedRows(NamedTuple):
    """Where an expert's matrix lies in a checkpoint that keeps a layer's experts in one tensor."""

    name: str
    shape: tuple[int, int, int]  # [experts, rows, K]
    expert: int
    first_row: int
    step: int = 1  # from one of its rows to the next
    transposed: bool = False  # unless it is quantised, the tensor is [experts, K, rows]


@dataclass(frozen=True)
class Weight:
    name: str  # as in a checkpoint; for an expert, as in one that stores experts one by one
    shape: tuple[int, ...]
    kind: Kind
    fused: FusedRows | None = None
    absorbed: bool = False  # folded into its neighbours: held in 16 bits, and never given its input


class Yarn(NamedTuple):
    """Rotary pairs are slowed, so that a model reads further than it first learnt to."""

    factor: float
    original_length: int
    turns: tuple[float, float]  # in that length: faster pairs are kept, slower ones fully slowed
    whole_pairs: bool  # whether the range between those two is rounded outwards
    magnitude: float  # of cosines and sines


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    rope_theta: float
    scale: float
    gated: bool = False  # each query head is followed by as many output gates
    qk_norm: bool = False
    yarn: Yarn | None = None
    biased: bool = False
    sinks: bool = False  # each head has one more logit, which attends to nothing
    window: int | None = None  # the keys that a query sees, its own included

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise InputError(f"{self.heads} attention heads cannot share {self.kv_heads} KV heads")
        if self.rotary_size % 2 or not 0 < self.rotary_size <= self.head_size:
            raise InputError(f"cannot rotate {self.rotary_size} of {self.head_size} head channels")

    def weights(self, layer: str, hidden: int) -> dict[str, Weight]:
        at = f"{layer}.self_attn"
        inner, kv = self.heads * self.head_size, self.kv_heads * self.head_size
        weights = {
            "q": Weight(f"{at}.q_proj.weight", (inner * (1 + self.gated), hidden), "projection"),
            "k": Weight(f"{at}.k_proj.weight", (kv, hidden), "projection"),
            "v": Weight(f"{at}.v_proj.weight", (kv, hidden), "projection"),
            "out": Weight(f"{at}.o_proj.weight", (hidden, inner), "projection"),
        }
        if self.biased:
            weights |= {f"{role}_bias": _bias_of(weight) for role, weight in weights.items()}
        if self.sinks:
            weights["sinks"] = Weight(f"{at}.sinks", (self.heads,), "bias")
        if self.qk_norm:
            for norm in ("q_norm", "k_norm"):
                weights[norm] = Weight(f"{at}.{norm}.weight", (self.head_size,), "norm")
        return weights


@dataclass(frozen=True)
class LatentSpec:
    """Attention whose heads all expand their keys and values from one cached vector."""

    heads: int
    query_rank: int
    latent_size: int
    plain_size: int  # the channels of a query or key that are not rotated
    rotary_size: int  # the rest, in adjacent pairs. This part of a key is cached too, and shared
    value_size: int
    rope_theta: float
    scale: float
    yarn: Yarn | None = None

    def __post_init__(self) -> None:
        if self.rotary_size % 2:
            raise InputError(f"cannot rotate {self.rotary_size} head channels in pairs")

    @property
    def cached_sizes(self) -> tuple[int, int]:
        return self.rotary_size, self.latent_size

    def weights(self, layer: str, hidden: int) -> dict[str, Weight]:
        at, rank, latent = f"{layer}.self_attn", self.query_rank, self.latent_size
        queries = self.heads * (self.plain_size + self.rotary_size), rank
        cached = latent + self.rotary_size, hidden
        expanded = self.heads * (self.plain_size + self.value_size), latent
        out = hidden, self.heads * self.value_size
        return {
            "q_down": Weight(f"{at}.q_a_proj.weight", (rank, hidden), "projection"),
            "q_norm": Weight(f"{at}.q_a_layernorm.weight", (rank,), "norm"),
            "q_up": Weight(f"{at}.q_b_proj.weight", queries, "projection"),
            "kv_down": Weight(f"{at}.kv_a_proj_with_mqa.weight", cached, "projection"),
            "kv_norm": Weight(f"{at}.kv_a_layernorm.weight", (latent,), "norm"),
            "kv_up": Weight(f"{at}.kv_b_proj.weight", expanded, "projection", absorbed=True),
            "out": Weight(f"{at}.o_proj.weight", out, "projection"),
        }


@dataclass(frozen=True)
class DeltaNetSpec:
    key_heads: int
    value_heads: int
    head_size: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise InputError(
                f"{self.value_heads} DeltaNet value heads cannot share {self.key_heads} key heads"
            )

    @property
    def channels(self) -> int:
        """Queries, keys and values, which all go through the convolution."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    def weights(self, layer: str, hidden: int) -> dict[str, Weight]:
        at = f"{layer}.linear_attn"
        heads, inner = self.value_heads, self.value_heads * self.head_size
        return {
            "qkv": Weight(f"{at}.in_proj_qkv.weight", (self.channels, hidden), "projection"),
            "z": Weight(f"{at}.in_proj_z.weight", (inner, hidden), "projection"),
            "a": Weight(f"{at}.in_proj_a.weight", (heads, hidden), "gate"),
            "b": Weight(f"{at}.in_proj_b.weight", (heads, hidden), "gate"),
            "conv": Weight(f"{at}.conv1d.weight", (self.channels, 1, self.conv_width), "gate"),
            "a_log": Weight(f"{at}.A_log", (heads,), "gate"),
            "dt_bias": Weight(f"{at}.dt_bias", (heads,), "gate"),
            "norm": Weight(f"{at}.norm.weight", (self.head_size,), "norm"),
            "out": Weight(f"{at}.out_proj.weight", (hidden, inner), "projection"),
        }


Mixer = AttentionSpec | LatentSpec | DeltaNetSpec


class ExpertWeights(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


@dataclass(frozen=True)
class MoeNames:
    """Tensor names within a layer."""

    router: str = "mlp.gate.weight"
    expert: str = "mlp.experts.{expert}.{matrix}.weight"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused_gate_up: str = "mlp.experts.gate_up_proj"
    fused_down: str = "mlp.experts.down_proj"
    # If set, a block FP8 checkpoint keeps its experts fused, under these two names.
    fused_quantized: tuple[str, str] | None = None
    fused_in_bf16: bool = True  # or one by one, where engines read no other layout
    # As gpt-oss does: always fused, gate's and up's rows in turns, and MXFP4 as `_blocks`.
    interleaved: bool = False
    shared: str = "mlp.shared_expert.{matrix}.weight"
    shared_gate: str | None = "mlp.shared_expert_gate.weight"
    dense: str = "mlp.{matrix}.weight"  # in a layer without experts


class ExpertGroups(NamedTuple):
    """Routing by sigmoid scores, among the best groups, as `kernels.route.Groups`."""

    total: int
    kept: int
    scale: float


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    names: MoeNames = MoeNames()
    biased: bool = False  # the router, and the routed experts
    clamp: tuple[float, float] | None = None  # SwiGLU's alpha and limit, as `kernels.experts.Clamp`
    groups: ExpertGroups | None = None  # or else weights are the softmax of the top k

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise InputError(f"a token cannot choose {self.top_k} of {self.experts} experts")
        if self.groups:
            total, kept, _ = self.groups
            size = self.experts // total
            if self.experts % total or size < 2:
                raise InputError(f"{self.experts} experts do not make {total} groups of 2 or more")
            if not self.top_k <= kept * size <= self.experts:
                raise InputError(f"cannot choose {self.top_k} experts in {kept} of {total} groups")

    def weights(self, layer: str, hidden: int) -> dict[str, Weight]:
        """All but the routed experts' matrices."""
        weights = {"router": Weight(f"{layer}.{self.names.router}", (self.experts, hidden), "gate")}
        if self.biased:
            weights["router_bias"] = _bias_of(weights["router"])
            for role, name, size in (
                ("gate_up_bias", self.names.fused_gate_up, 2 * self.width),
                ("down_bias", self.names.fused_down, hidden),
            ):
                weights[role] = Weight(f"{layer}.{name}_bias", (self.experts, size), "bias")
        if self.groups:
            name = weights["router"].name.removesuffix("weight") + "e_score_correction_bias"
            weights["choice_bias"] = Weight(name, (self.experts,), "bias")
        if self.shared_width:
            if gate := self.names.shared_gate:
                weights["shared_gate"] = Weight(f"{layer}.{gate}", (1, hidden), "gate")
            weights |= self.mlp(layer, self.names.shared, hidden, self.shared_width)._asdict()
        return weights

    def mlp(self, layer: str, pattern: str, hidden: int, width: int) -> ExpertWeights:
        """One that every token goes through."""
        names = (f"{layer}.{pattern.format(matrix=matrix)}" for matrix in self.names.matrices)
        parts = zip(names, _mlp_shapes(hidden, width), strict=True)
        return ExpertWeights(*(Weight(name, shape, "projection") for name, shape in parts))

    def expert(self, layer: str, hidden: int, expert: int) -> ExpertWeights:
        gate_up, down = f"{layer}.{self.names.fused_gate_up}", f"{layer}.{self.names.fused_down}"
        gate_up_shape, turns = (self.experts, 2 * self.width, hidden), self.names.interleaved
        fused = (
            FusedRows(gate_up, gate_up_shape, expert, 0, 1 + turns, turns),
            FusedRows(gate_up, gate_up_shape, expert, 1 if turns else self.width, 1 + turns, turns),
            FusedRows(down, (self.experts, hidden, self.width), expert, 0, 1, turns),
        )
        names = (self.names.expert.format(expert=expert, matrix=m) for m in self.names.matrices)
        parts = zip(names, _mlp_shapes(hidden, self.width), fused, strict=True)
        return ExpertWeights(
            *(Weight(f"{layer}.{name}", shape, "expert", rows) for name, shape, rows in parts)
        )


def _bias_of(weight: Weight) -> Weight:
    return Weight(weight.name.removesuffix("weight") + "bias", weight.shape[:1], "bias")


def _mlp_shapes(hidden: int, width: int) -> tuple[tuple[int, int], ...]:
    return (width, hidden), (width, hidden), (hidden, width)


@dataclass(frozen=True)
class Architecture:
    family: str
    prefix: str  # of every tensor name but the head's
    vocab_size: int
    hidden_size: int
    max_length: int
    mixers: tuple[Mixer, ...]  # one a layer
    moe: MoeSpec
    norm_eps: float
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    tied_head: bool = False
    aliases: tuple[tuple[str, str], ...] = ()  # a piece of a name in some checkpoints, and ours
    unused: tuple[str, ...] = ()  # prefixes of tensors that text generation does not need
    draft_layers: tuple[tuple[str, Mixer], ...] = ()  # MTP, by name: converted, never run
    dense_layers: int = 0  # the first ones have one MLP in place of experts
    dense_width: int = 0

    def __post_init__(self) -> None:
        if self.dense_layers and not self.moe_layers:
            raise InputError(f"the first {self.layers} layers have no experts; keep more of them")

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @property
    def moe_layers(self) -> range:
        """Loads and placements have a row for each of these."""
        return range(self.dense_layers, self.layers)

    def first_layers(self, count: int) -> "Architecture":
        if not 1 <= count <= self.layers:
            raise InputError(f"cannot keep {count} layers of a model that has {self.layers}")
        return replace(self, mixers=self.mixers[:count])

    def layer_name(self, layer: int) -> str:
        return f"{self.prefix}.layers.{layer}"

    def own_name(self, stored: str) -> str:
        for alias, ours in self.aliases:
            if alias in stored and ours not in stored:
                return stored.replace(alias, ours)
        return stored

    def outer_weights(self) -> dict[str, Weight]:
        table = (self.vocab_size, self.hidden_size)
        weights = {
            "embedding": Weight(f"{self.prefix}.embed_tokens.weight", table, "embedding"),
            "norm": Weight(f"{self.prefix}.norm.weight", (self.hidden_size,), "norm"),
        }
        if not self.tied_head:
            weights["head"] = Weight("lm_head.weight", table, "head")
        return weights

    def layer_norms(self, layer: int) -> tuple[Weight, Weight]:
        """Before the mixer, and before the experts."""
        return self._norms(self.layer_name(layer))

    def dense_mlp(self, layer: int) -> ExpertWeights:
        at = self.layer_name(layer)
        return self.moe.mlp(at, self.moe.names.dense, self.hidden_size, self.dense_width)

    def weights(self, experts: Sequence[int] | None = None) -> Iterator[Weight]:
        """Every weight of the text model, with all routed experts or only the given ones."""
        yield from self.outer_weights().values()
        for layer, mixer in enumerate(self.mixers):
            if layer in self.moe_layers:
                yield from self.layer_weights(self.layer_name(layer), mixer, experts)
            else:
                yield from self._mixer_weights(self.layer_name(layer), mixer)
                yield from self.dense_mlp(layer)

    def layer_weights(
        self, at: str, mixer: Mixer, experts: Sequence[int] | None = None
    ) -> Iterator[Weight]:
        """Of a layer that has experts."""
        yield from self._mixer_weights(at, mixer)
        yield from self.moe.weights(at, self.hidden_size).values()
        for expert in range(self.moe.experts) if experts is None else experts:
            yield from self.moe.expert(at, self.hidden_size, expert)

    def _mixer_weights(self, at: str, mixer: Mixer) -> tuple[Weight, ...]:
        return *self._norms(at), *mixer.weights(at, self.hidden_size).values()

    def _norms(self, at: str) -> tuple[Weight, Weight]:
        return (
            Weight(f"{at}.input_layernorm.weight", (self.hidden_size,), "norm"),
            Weight(f"{at}.post_attention_layernorm.weight", (self.hidden_size,), "norm"),
        )
