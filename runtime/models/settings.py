"""The `config.json` settings that families share. A `Literal` lists what the runtime implements."""

import math
from typing import Annotated, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from bringup.runtime.architecture import Yarn

Size = Annotated[int, Field(gt=0)]
Layers = Annotated[int, Field(gt=0, le=10_000)]
Positive = Annotated[float, Field(gt=0)]


class Settings(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Rope(Settings):
    rope_type: Literal["default"] = "default"
    type: Literal["default"] = "default"  # the older name of rope_type
    rope_theta: Positive | None = None
    partial_rotary_factor: Positive | None = None


class YarnRope(Rope):
    rope_type: Literal["yarn"] = Field(validation_alias=AliasChoices("rope_type", "type"))  # type: ignore[assignment]
    type: Literal["yarn"] = "yarn"  # type: ignore[assignment]
    partial_rotary_factor: Literal[1] | None = None
    factor: Annotated[float, Field(ge=1)]
    original_max_position_embeddings: Size
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: Positive | None = None
    mscale: Annotated[float, Field(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0)] | None = None

    @property
    def yarn(self) -> Yarn:
        magnitude = self.gain(1)
        if self.mscale and self.mscale_all_dim:
            magnitude = self.gain(self.mscale) / self.gain(self.mscale_all_dim)
        length, turns = self.original_max_position_embeddings, (self.beta_fast, self.beta_slow)
        return Yarn(self.factor, length, turns, self.truncate, self.attention_factor or magnitude)

    def gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(self.factor)


class Decoder(Settings):
    """Defaults are those of transformers."""

    vocab_size: Size
    hidden_size: Size
    num_attention_heads: Size
    num_experts_per_tok: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Literal[False] = False
    rope_parameters: Rope | None = None
    rope_scaling: Rope | None = None  # this and rope_theta are the older spelling
    rope_theta: Positive = 10_000.0

    @property
    def rope(self) -> Rope:
        return self.rope_scaling or self.rope_parameters or Rope()

    @property
    def theta(self) -> float:
        return self.rope.rope_theta or self.rope_theta
