# @package _global_
defaults:
  - override /quant: fp8
  - override /eplb: none

model:
  name: qwen3_30b
  path: Qwen/Qwen3-30B-A3B
  config:
    model_type: qwen3_moe
    vocab_size: 151936
    max_position_embeddings: 40960
    hidden_size: 2048
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
    head_dim: 128
    rope_theta: 1000000
    num_experts: 128
    num_experts_per_tok: 8
    norm_topk_prob: true
    moe_intermediate_size: 768

ranks: 1
record:
  prompts: gsm8k_train
  tokens: 65536
gsm8k:
  data: hub
  protocol: chat
