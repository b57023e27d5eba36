"""Helpers that edit tiny checkpoints, and that lay out published ones as sparse files."""

import json
import math

import torch
from safetensors.torch import load_file, save_file

from bringup.runtime.checkpoint.convert import JOURNAL, convert
from bringup.runtime.checkpoint.files import read_config
from bringup.runtime.checkpoint.plan import plan_conversion
from bringup.runtime.models import describe

FP8 = {"projection": "fp8", "expert": "fp8"}
BF16 = {"projection": "bf16", "expert": "bf16"}
NVFP4 = {"projection": "bf16", "expert": "nvfp4"}
MIXED = {"projection": "fp8_tensor", "expert": "nvfp4"}
MXFP4 = {"projection": "bf16", "expert": "mxfp4"}


def architecture_of(folder):
    return describe(read_config(folder))


def tensors_of(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def contents(folder):
    """Without the journal, whose sums depend on the order of adding."""
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != JOURNAL}


def rewrite(source, folder, change=None, **settings):
    """A one-file copy, after `change` has edited its tensors and `settings` its config."""
    tensors = tensors_of(source)
    if change:
        change(tensors)
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(read_config(source) | settings))
    return folder


def converted(source, output, formats, ranges=None, by_error=True, **options):
    output.mkdir(exist_ok=True)
    architecture = architecture_of(source)
    if ranges is None:
        ranges = {weight.name: 8.0 for weight in architecture.weights()}
    plan = plan_conversion(source, architecture, formats, **options)
    convert(plan, output, lambda done, total: None, ranges, by_error)
    return output


def qwen3_5_config(hidden, layers, heads, value_heads, experts, top_k, width):
    text = {
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_experts": experts,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": width,
    }
    vision = {"out_hidden_size": hidden}
    return {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": vision}


QWEN_35B = qwen3_5_config(2048, 40, 16, 32, 256, 8, 512)
QWEN_397B = qwen3_5_config(4096, 60, 32, 64, 512, 10, 1024)
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "max_position_embeddings": 163840,
    "hidden_size": 7168,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}


def mtp_tensors(shapes, attention_layer):
    """The shapes of an MTP module: a layer like the given one, its experts stored one by one."""
    at = f"model.language_model.layers.{attention_layer}."
    mtp = {n.replace(at, "mtp.layers.0."): shape for n, shape in shapes.items() if at in n}
    del mtp["mtp.layers.0.mlp.experts.gate_up_proj"]
    experts, hidden, width = mtp.pop("mtp.layers.0.mlp.experts.down_proj")
    for expert in range(experts):
        at = f"mtp.layers.0.mlp.experts.{expert}"
        mtp[f"{at}.gate_proj.weight"] = mtp[f"{at}.up_proj.weight"] = (width, hidden)
        mtp[f"{at}.down_proj.weight"] = (hidden, width)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        mtp[f"mtp.{norm}.weight"] = (hidden,)
    return mtp | {"mtp.fc.weight": (hidden, 2 * hidden)}


def with_mtp(tensors):
    shapes = mtp_tensors({name: tensor.shape for name, tensor in tensors.items()}, 1)
    tensors.update({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()})


def save_sparse_release(config, folder):
    """Qwen's bf16 release, with the shapes that transformers gives and no data on disk."""
    import transformers

    with torch.device("meta"):
        settings = transformers.Qwen3_5MoeConfig.from_dict(json.loads(json.dumps(config)))
        model = transformers.Qwen3_5MoeForConditionalGeneration(settings)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    header, end = {}, 0
    for name, shape in (shapes | mtp_tensors(shapes, 3)).items():
        dtype, item = ("F32", 4) if name.endswith(("A_log", "_attn.norm.weight")) else ("BF16", 2)
        start, end = end, end + item * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
