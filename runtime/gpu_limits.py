"""The sizes that the Triton kernels take. With others they would fail to compile, or be wrong."""

from collections.abc import Iterator

from bringup.runtime.architecture import Architecture, AttentionSpec, DeltaNetSpec, LatentSpec
from bringup.runtime.config import EngineConfig


def uses_triton(config: EngineConfig) -> bool:
    return config.device != "cpu" and config.dtype != "float32" and config.activations != "stored"


def unsupported_size(config: EngineConfig) -> str | None:
    if uses_triton(config) and (need := next(_needs(config.model.architecture), None)):
        return f"the GPU kernels need {need}. Try engine.dtype=float32, which runs torch's ops"
    return None


def _needs(model: Architecture) -> Iterator[str]:
    if model.hidden_size % 64:
        yield f"a hidden size in 64s, not {model.hidden_size}"
    for spec in dict.fromkeys(model.mixers):
        match spec:
            case AttentionSpec():
                sizes, least = {"attention heads": spec.head_size}, 16
            case LatentSpec():
                sizes, least = {"rotary keys": spec.rotary_size, "latents": spec.latent_size}, 16
            case DeltaNetSpec():
                sizes, least = {"DeltaNet heads": spec.head_size}, 32
        for name, size in sizes.items():
            if size < least or size.bit_count() > 1:
                yield f"{name} whose size is a power of two from {least} up, not {size}"
