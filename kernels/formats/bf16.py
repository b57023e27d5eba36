"""A matrix that is not quantised."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bf16:
    name: ClassVar[str] = "bf16"
    values: Tensor  # [N, K]; bf16 when we write it, any float type when read

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @classmethod
    def quantize(cls, weight: Tensor) -> "Bf16":
        return cls(weight.bfloat16())

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype)
