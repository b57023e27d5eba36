# @package _global_
defaults:
  - /family/qwen3_5
  - override /quant: fp8
  - override /eplb: none

model:
  name: qwen3_5_35b
  path: Qwen/Qwen3.5-35B-A3B
  config:
    text_config:
      hidden_size: 2048
      num_hidden_layers: 40
      num_attention_heads: 16
      linear_num_value_heads: 32
      num_experts: 256
      num_experts_per_tok: 8
      moe_intermediate_size: 512
      shared_expert_intermediate_size: 512

ranks: 1

gate:
  references:
    - {protocol: gsm8k_chat, experts: fp8, score: 94.52, source: "TensorRT-LLM's accuracy tests"}
    - {protocol: gsm8k_chat, experts: bf16, score: 89.196, source: "TensorRT-LLM's accuracy tests"}
    - {protocol: gsm8k, experts: fp8, score: 77.25, source: "vLLM's pull request 37340"}
