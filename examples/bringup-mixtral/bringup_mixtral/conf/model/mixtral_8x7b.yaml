# @package _global_
defaults:
  - override /quant: fp8

model:
  name: mixtral_8x7b
  path: mistralai/Mixtral-8x7B-Instruct-v0.1
  config: # for dry runs and random weights, which then download nothing
    model_type: mixtral
    vocab_size: 32000
    max_position_embeddings: 32768
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    num_local_experts: 8
    num_experts_per_tok: 2

stages: [verify, perplexity]
