"""Checkpoints written by ModelOpt and compressed-tensors themselves, and their decoders."""

import copy
import json

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file

from bringup.runtime.checkpoint.files import read_config
from tests.checkpoints import tensors_of

NEVER = ("*visual*", "*embed_tokens*", "*mlp.gate.*", "*_gate.*", "*conv1d*", "*in_proj_[ab].*")


def modelopt_export(model, folder, numbers):
    """`numbers` maps globs of modules to "nvfp4" or "fp8"."""
    kinds = {
        "nvfp4": {
            "num_bits": (2, 1),
            "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)},
        },
        "fp8": {"num_bits": (4, 3), "axis": None},
    }
    rules = [{"quantizer_name": "*", "enable": False}]
    for glob, kind in numbers.items():
        for side in ("weight", "input"):
            rules.append({"quantizer_name": f"{glob}{side}_quantizer*", "cfg": kinds[kind]})
    rules.append({"quantizer_name": "*[kv]_bmm_quantizer", "cfg": kinds["fp8"]})
    rules += [{"quantizer_name": glob, "enable": False} for glob in NEVER]
    model = copy.deepcopy(model).bfloat16()
    model.config.architectures = [type(model).__name__]
    model.config.dtype = torch.bfloat16
    tokens = torch.arange(64)[None]
    mtq.quantize(model, {"quant_cfg": rules, "algorithm": "max"}, lambda model: model(tokens))
    export_hf_checkpoint(model, export_dir=folder)
    return folder


def modelopt_decode(tensors):
    weights = {}
    for name, codes in tensors.items():
        if codes.dtype == torch.uint8:
            shape = torch.Size((len(codes), 2 * codes.shape[1]))
            weights[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=tensors[f"{name}_scale"],
                double_scale=tensors[f"{name}_scale_2"],
                block_sizes={-1: 16},
            )
        elif f"{name}_scale" in tensors:
            weights[name] = codes.float() * tensors[f"{name}_scale"]
        elif "_scale" not in name:
            weights[name] = codes.float()
    return weights


def module_tree(tensors):
    """Modules with these parameters. Experts become `Linear`s, as llm-compressor makes them."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, leaf = name.split(".")
        parent = root
        for depth, step in enumerate(path, 1):
            if not hasattr(parent, step):
                linear = depth == len(path) and tensor.ndim == 2 and "embed" not in step
                module = (
                    torch.nn.Linear(*tensor.shape[::-1], False) if linear else torch.nn.Module()
                )
                parent.add_module(step, module)
            parent = getattr(parent, step)
        setattr(parent, leaf, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    return root


@torch.no_grad()
def compressed_export(source, folder, preset, targets):
    """Returns the weights as compressed-tensors decodes them."""
    model = module_tree(tensors_of(source))
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: targets}))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            _observe(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(read_config(source)))
    compressor.update_config(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    compressor.decompress_model(model)
    return {name: t.float() for name, t in model.state_dict().items() if "_scale" not in name}


def _observe(module):
    """The part that llm-compressor plays: the range of each block."""
    arguments, weight = module.quantization_scheme.weights, module.weight.float()
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
        module.input_global_scale.fill_(2688 / 8)
    if hasattr(module, "input_scale"):
        module.input_scale.fill_(2**-6)
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
    scale, _ = calculate_qparams(
        blocks.amin((1, 3)),
        blocks.amax((1, 3)),
        arguments,
        global_scale=getattr(module, "weight_global_scale", None),
    )
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
