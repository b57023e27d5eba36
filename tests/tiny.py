"""Tiny checkpoints written by transformers, the oracle for whole models."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = 256  # the token after the 256 bytes
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{{ '' if enable_thinking is false else ' hm' }}"
    "{% endif %}"
)


def granite_config(**sizes):
    settings = {
        "vocab_size": END + 1,
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "attention_multiplier": 0.11,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 4096,
        "bos_token_id": END,
        "eos_token_id": END,
    }
    return transformers.GraniteMoeConfig(**settings | sizes)


def qwen3_config(**sizes):
    settings = {
        "vocab_size": END + 1,
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "num_experts": 10,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "moe_intermediate_size": 128,
        "eos_token_id": END,
    }
    return transformers.Qwen3MoeConfig(**settings | sizes)


def qwen3_5_config(**sizes):
    text = {
        "vocab_size": END + 1,
        "hidden_size": 128,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "num_experts": 10,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
        "max_position_embeddings": 4096,
        "eos_token_id": END,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "patch_size": 2, "num_position_embeddings": 4}
    return transformers.Qwen3_5MoeConfig(text_config=text | sizes, vision_config=vision)


def gpt_oss_config(**sizes):
    """No size divides by 128, the limit clamps many values, and YaRN's ramp spans several pairs."""
    settings = {
        "vocab_size": END + 1,
        "hidden_size": 160,
        "intermediate_size": 160,  # as square as the real one, so a missed transpose fits
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "num_local_experts": 10,
        "num_experts_per_tok": 3,
        "sliding_window": 24,
        "swiglu_limit": 1.5,
        "eos_token_id": END,
    }
    return transformers.GptOssConfig(**settings | sizes)


def deepseek_v3_config(**sizes):
    """The cached vector ends in a partial FP8 block, as the real one does."""
    yarn = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 128}
    settings = {
        "vocab_size": END + 1,
        "hidden_size": 128,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "q_lora_rank": 96,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 48,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "intermediate_size": 256,
        "moe_intermediate_size": 128,
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "max_position_embeddings": 5120,
        "rope_parameters": yarn | {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        "eos_token_id": END,
    }
    return transformers.DeepseekV3Config(**settings | sizes)


FAMILIES = {
    "deepseek_v3": (transformers.DeepseekV3ForCausalLM, deepseek_v3_config),
    "gpt_oss": (transformers.GptOssForCausalLM, gpt_oss_config),
    "granite": (transformers.GraniteMoeForCausalLM, granite_config),
    "qwen3": (transformers.Qwen3MoeForCausalLM, qwen3_config),
    "qwen3_5": (transformers.Qwen3_5MoeForConditionalGeneration, qwen3_5_config),
}


def weights_of(model):
    buffers = {name: b for name, b in model.named_buffers() if name.endswith("correction_bias")}
    return dict(model.named_parameters()) | buffers


@torch.no_grad()
def randomize(model):
    """Initial values hide mistakes: a norm weight of 0 or 1 passes under either convention."""
    torch.manual_seed(0)
    for name, weight in weights_of(model).items():
        if name.endswith("A_log"):
            weight.uniform_(-5, 0)  # slow decay in some heads, so that old state matters
        elif name.endswith("correction_bias"):
            weight.normal_(std=0.1)
        elif weight.ndim == 1 or name.endswith("_bias"):
            weight.add_(torch.randn_like(weight), alpha=0.3)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16())
    return model.eval()


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
    fast.chat_template = CHAT_TEMPLATE
    fast.save_pretrained(folder)


def split_granite_experts(tensors):
    """One tensor an expert, which transformers does not write for Granite."""
    for name in [name for name in tensors if name.endswith("input_linear.weight")]:
        block = name.removesuffix("input_linear.weight")
        gate, up = tensors.pop(name).chunk(2, dim=1)
        down = tensors.pop(f"{block}output_linear.weight")
        for matrix, stack in (("w1", gate), ("w3", up), ("w2", down)):
            for expert, weight in enumerate(stack):
                tensors[f"{block}experts.{expert}.{matrix}.weight"] = weight.clone()


def save_tiny(family, folder, fused=True):
    """Writes a bf16 checkpoint, and returns the same model in fp32."""
    build, config = FAMILIES[family]
    model = randomize(build(config()).float())
    model.save_pretrained(folder, save_original_format=family == "granite" or not fused)
    file = Path(folder) / "model.safetensors"
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(file).items()}
    if not fused:
        split_granite_experts(tensors)
    save_file(tensors, file, {"format": "pt"})
    save_tokenizer(folder)
    return model
