"""Number formats. Each is a dataclass of tensors that quantises and dequantises a matrix."""

from bringup.kernels.formats.bf16 import Bf16
from bringup.kernels.formats.fp8 import Fp8
from bringup.kernels.formats.mxfp4 import Mxfp4
from bringup.kernels.formats.nvfp4 import Nvfp4

Matrix = Bf16 | Fp8 | Nvfp4 | Mxfp4
FORMATS: dict[str, type[Matrix]] = {"bf16": Bf16, "fp8": Fp8, "nvfp4": Nvfp4, "mxfp4": Mxfp4}
