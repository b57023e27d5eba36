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
    shared_gate: str = "mlp.shared_expert_gate.weight"


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    shared_width: int = 0
    names: MoeNames = MoeNames()
    biased: bool = False  # the router, and the routed experts
    clamp: tuple[float, float] | None = None  # SwiGLU's alpha and limit, as `kernels.experts.Clamp`

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise InputError(f"a token cannot choose {self.top_k} of {self.experts} experts")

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
        if self.shared_width:
            weights["shared_gate"] = Weight(
                f"{layer}.{self.names.shared_gate}", (1, hidden), "gate"
            )
            shapes = _mlp_shapes(hidden, self.shared_width)
            for role, matrix, shape in zip(
                ExpertWeights._fields, self.names.matrices, shapes, strict=True
            ):
                name = f"{layer}.{self.names.shared.format(matrix=matrix)}"
                weights[role] = Weight(name, shape, "projection")
        return weights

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
    mixers: tuple[AttentionSpec | DeltaNetSpec, ...]  # one a layer
    moe: MoeSpec
    norm_eps: float
    norm_offset: float = 0.0  # norms multiply by this plus their weight
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    tied_head: bool = False
    aliases: tuple[tuple[str, str], ...] = ()  # a piece of a name in some checkpoints, and ours
    unused: tuple[str, ...] = ()  # prefixes of tensors that text generation does not need
    draft_layers: tuple[tuple[str, AttentionSpec], ...] = ()  # MTP, by name: converted, never run

    @property
    def layers(self) -> int:
        return len(self.mixers)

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

    def weights(self, experts: Sequence[int] | None = None) -> Iterator[Weight]:
        """Every weight of the text model, with all routed experts or only the given ones."""
        yield from self.outer_weights().values()
        for layer, mixer in enumerate(self.mixers):
            yield from self.layer_weights(self.layer_name(layer), mixer, experts)

    def layer_weights(
        self, at: str, mixer: AttentionSpec | DeltaNetSpec, experts: Sequence[int] | None = None
    ) -> Iterator[Weight]:
        yield from self._norms(at)
        yield from mixer.weights(at, self.hidden_size).values()
        yield from self.moe.weights(at, self.hidden_size).values()
        for expert in range(self.moe.experts) if experts is None else experts:
            yield from self.moe.expert(at, self.hidden_size, expert)

    def _norms(self, at: str) -> tuple[Weight, Weight]:
        return (
            Weight(f"{at}.input_layernorm.weight", (self.hidden_size,), "norm"),
            Weight(f"{at}.post_attention_layernorm.weight", (self.hidden_size,), "norm"),
        )
