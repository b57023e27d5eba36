"""The `quantization_config` of each kind of checkpoint, read and written. Imports no torch."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from bringup.errors import InputError
from bringup.runtime.architecture import QUANTIZABLE
from bringup.runtime.checkpoint.layouts import BLOCKS, FP8_BLOCK, LAYOUTS, StoredWeight, module_of

MODELOPT_FILE = "hf_quant_config.json"
MODELOPT_ALGORITHMS = {"nvfp4": "NVFP4", "fp8_tensor": "FP8"}  # by the format that we write
# The formats that each method can declare in one checkpoint, beside bf16.
METHODS = {"fp8": {"fp8"}, "modelopt": set(MODELOPT_ALGORITHMS), "compressed-tensors": {"mxfp4"}}
GPT_OSS_PLAIN = [
    "model.layers.*.self_attn",
    "model.layers.*.mlp.router",
    "model.embed_tokens",
    "lm_head",
]

# What we read under the names in a config, and about how large that is.
_READABLE = {
    "fp8": "fp8",
    "mxfp4": "mxfp4",
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "compressed-tensors float8"), "fp8"),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "compressed-tensors float4"), "nvfp4"),
}


def declared_formats(config: Mapping[str, Any]) -> dict[str, str]:
    """Refuses a scheme that we cannot read, and estimates each kind's format without weights."""
    scheme = config.get("quantization_config")
    if not scheme:
        return {}
    try:
        names = sorted(set(_algorithms(scheme)))
    except (AttributeError, KeyError, TypeError):
        raise InputError("the checkpoint's quantization_config is malformed") from None
    for name in names:
        if name not in _READABLE:
            raise InputError(
                f"cannot read a checkpoint quantised with {name}; use its unquantised release, "
                "or one in block FP8 or gpt-oss's MXFP4, "
                "or in FP8 or FP4 from ModelOpt or compressed-tensors"
            )
    for format in "nvfp4", "mxfp4":
        if any(_READABLE[name] == format for name in names):
            return {"expert": format}
    return dict.fromkeys(QUANTIZABLE, "fp8") if names else {}


def _algorithms(scheme: Mapping[str, Any]) -> Iterator[str]:
    method = scheme.get("quant_method")
    if method == "fp8":
        if scheme.get("weight_block_size") != list(FP8_BLOCK):
            yield f"fp8 and weight_block_size {scheme.get('weight_block_size')}"
        elif scheme.get("activation_scheme", "dynamic") != "dynamic":
            yield f"fp8 and {scheme['activation_scheme']} activation scales"
        yield "fp8"
    elif method == "compressed-tensors":
        if scheme.get("transform_config"):  # rotations, which activations would need too
            yield "compressed-tensors and a transform_config"
        for group in scheme["config_groups"].values():
            if weights := group.get("weights"):
                yield f"{method} {weights.get('type', 'int')}{weights['num_bits']}"
    elif algorithm := (inner := scheme.get("quantization", scheme)).get("quant_algo"):  # ModelOpt
        mixed = algorithm == "MIXED_PRECISION"
        for layer in inner["quantized_layers"].values() if mixed else [inner]:
            yield layer["quant_algo"].upper()
    else:
        yield str(method or "an unnamed scheme")


def method_for(formats: Collection[str]) -> str | None:
    """The `quant_method` of a checkpoint in these formats."""
    quantized = set(formats) - {"bf16"}
    if not quantized:
        return None
    for method, possible in METHODS.items():
        if quantized <= possible:
            return method
    raise InputError(
        f"cannot write {' with '.join(sorted(quantized))}: engines share no layout for that. "
        "Only nvfp4 and fp8_tensor mix with each other, and any format with bf16"
    )


def describe_outputs(
    outputs: Collection[StoredWeight], draft_layers: Iterable[str]
) -> tuple[dict[str, Any] | None, dict[str, Any] | None]:
    """The `quantization_config` of these tensors, and ModelOpt's own file if it is theirs."""
    if any(output.parts[0].name.endswith(BLOCKS) for output in outputs):
        return {"quant_method": "mxfp4", "modules_to_not_convert": GPT_OSS_PLAIN}, None
    modules = {
        module_of(output.parts[0].name): output.format
        for output in outputs
        if len(output.parts[0].shape) > 1
    }
    # Full names, since engines match short ones by different rules. A tied head has no tensor.
    plain = sorted({name for name, format in modules.items() if format == "bf16"} | {"lm_head"})
    quantized = {name: format for name, format in sorted(modules.items()) if format != "bf16"}
    match method_for(quantized.values()):
        case "fp8":
            return _block_fp8(plain), None
        case "compressed-tensors":
            return _mxfp4(plain), None
        case "modelopt":
            # TensorRT-LLM translates the name of an MTP layer, but not `mtp*`.
            drafts = (f"{layer}*" for layer in draft_layers)
            return _modelopt(quantized, sorted({*_subtrees(plain, quantized), *drafts}))
    return None, None


def _block_fp8(plain: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(FP8_BLOCK),
        "modules_to_not_convert": plain,
    }


def _mxfp4(plain: list[str]) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    format = "mxfp4-pack-quantized"
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "format": format, "weights": weights}},
        "ignore": plain,
    }


def _modelopt(
    quantized: Mapping[str, str], excluded: list[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    # A layer's routed experts are one module to the engines.
    modules = {"".join(name.partition(".experts")[:2]): f for name, f in quantized.items()}
    formats = sorted(set(modules.values()))
    mixed = len(formats) > 1
    groups = {}
    for index, format in enumerate(formats):
        numbers = {"dynamic": False, "num_bits": 4 if format == "nvfp4" else 8, "type": "float"}
        numbers |= _group_size(format)
        targets = [name for name in modules if modules[name] == format] if mixed else ["Linear"]
        group = {"input_activations": numbers, "weights": numbers, "targets": targets}
        groups[f"group_{index}"] = group

    def algorithm(format: str) -> dict[str, Any]:
        return {"quant_algo": MODELOPT_ALGORITHMS[format], **_group_size(format)}

    shared = algorithm(formats[0])
    if mixed:
        layers = {name: algorithm(format) for name, format in modules.items()}
        shared = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    # Loaders know the layout by this name.
    producer = {"producer": {"name": "modelopt", "version": "bringup"}}
    inline = {"quant_method": "modelopt", **shared, "config_groups": groups, "ignore": excluded}
    own = {**shared, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    return producer | inline, {**producer, "quantization": own}


def _group_size(format: str) -> dict[str, int]:
    return {"group_size": LAYOUTS[format].columns} if format == "nvfp4" else {}


def _subtrees(plain: Iterable[str], quantized: Iterable[str]) -> Iterator[str]:
    """Globs for whole unquantised subtrees, which also cover the modules that engines fuse."""
    taken = {ancestor for name in quantized for ancestor in _lineage(name)}
    for name in plain:
        root = next(ancestor for ancestor in _lineage(name) if ancestor not in taken)
        # `layers.1*` would take in layer 10.
        yield name if root == name else root + (".*" if root[-1].isdigit() else "*")


def _lineage(name: str) -> list[str]:
    """`a`, `a.b`, `a.b.c`"""
    pieces = name.split(".")
    return [".".join(pieces[: end + 1]) for end in range(len(pieces))]
