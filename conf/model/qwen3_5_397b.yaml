# @package _global_
defaults:
  - /family/qwen3_5
  - override /quant: fp8
  - override /eplb: static

model:
  name: qwen3_5_397b
  path: Qwen/Qwen3.5-397B-A17B
  config:
    text_config:
      hidden_size: 4096
      num_hidden_layers: 60
      num_attention_heads: 32
      linear_num_value_heads: 64
      num_experts: 512
      num_experts_per_tok: 10
      moe_intermediate_size: 1024
      shared_expert_intermediate_size: 1024

ranks: 4

gate:
  references:
    - protocol: gsm8k_chat
      experts: nvfp4
      score: 95.0
      source: TensorRT-LLM's accuracy tests, with an FP8 KV cache
