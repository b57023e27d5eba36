# @package _global_
# The quick start: every stage on two CPU cores, with no data set to download.
defaults:
  - override /quant: fp8
  - override /eplb: static

model:
  name: granite_1b
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  config:
    model_type: granitemoe
    vocab_size: 49155
    hidden_size: 1024
    num_hidden_layers: 24
    max_position_embeddings: 131072
    num_attention_heads: 16
    num_key_value_heads: 8
    rope_theta: 1500000.0
    num_local_experts: 32
    num_experts_per_tok: 8
    intermediate_size: 512
    rms_norm_eps: 1.0e-06
    attention_multiplier: 0.015625
    embedding_multiplier: 12.0
    residual_multiplier: 0.22
    logits_scaling: 6.0
    tie_word_embeddings: true

ranks: 2
engine:
  device: cpu # two ranks would need two GPUs

record:
  random_tokens: 1024
infer:
  max_tokens: 32
bench:
  concurrency: 16
  requests: 16
  input_tokens: 32
  output_tokens: 32
  repeats: 1
gsm8k:
  data: sample
