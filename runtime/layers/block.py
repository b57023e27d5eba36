"""One layer of a model: a mixer, then the experts, each behind a norm."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from bringup.kernels.batch import Batch
from bringup.kernels.terms import Terms
from bringup.runtime.architecture import AttentionSpec, DeltaNetSpec, LatentSpec
from bringup.runtime.layers.attention import Attention
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.delta_net import DeltaNet
from bringup.runtime.layers.latent import LatentAttention
from bringup.runtime.layers.moe import Dense, Moe

MIXERS: dict[type, Any] = {
    AttentionSpec: Attention,
    DeltaNetSpec: DeltaNet,
    LatentSpec: LatentAttention,
}


class Stream(NamedTuple):
    """The residual stream, with the last block's output left for the next norm to add."""

    residual: Tensor  # [rows, hidden]
    branches: Sequence[Terms] = ()


class Block:
    def __init__(self, layer: int, build: Builder) -> None:
        model = build.architecture
        spec = model.mixers[layer]
        self.ops = build.ops
        self.mixer = MIXERS[type(spec)](spec, model.layer_name(layer), build)
        self.moe = Moe(layer, build) if layer in model.moe_layers else Dense(layer, build)
        before_mixer, before_moe = model.layer_norms(layer)
        self.mixer_norm = build.norm(before_mixer, self.mixer.project_in.fp8_input)
        self.moe_norm = build.norm(before_moe, self.moe.experts.gate_up[0].fp8_input)

    def __call__(self, stream: Stream, cache: Sequence[Tensor], batch: Batch) -> Stream:
        residual, x = self.ops.add_norm(*stream, self.mixer_norm)
        residual, x = self.ops.add_norm(residual, [self.mixer(x, cache, batch)], self.moe_norm)
        return Stream(residual, self.moe(x, batch))
