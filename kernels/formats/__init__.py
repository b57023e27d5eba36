"""Number formats. Each is a dataclass of tensors that quantises and dequantises a matrix."""

from bringup.kernels.formats.bf16 import Bf16
from bringup.kernels.formats.fp8 import Fp8

Matrix = Bf16 | Fp8
FORMATS: dict[str, type[Matrix]] = {"bf16": Bf16, "fp8": Fp8}
