# @package _global_
defaults:
  - /family/qwen3_5
  - override /quant: fp8
  - override /eplb: static

model:
  name: qwen3_5_122b
  path: Qwen/Qwen3.5-122B-A10B
  config:
    text_config:
      hidden_size: 3072
      num_hidden_layers: 48
      num_attention_heads: 32
      linear_num_value_heads: 64
      num_experts: 256
      num_experts_per_tok: 8
      moe_intermediate_size: 1024
      shared_expert_intermediate_size: 1024

ranks: 2
