# @package _global_
# What the gpt-oss recipes share.
model:
  config:
    model_type: gpt_oss
    vocab_size: 201088
    max_position_embeddings: 131072
    hidden_size: 2880
    intermediate_size: 2880
    num_attention_heads: 64
    num_key_value_heads: 8
    head_dim: 64
    num_experts_per_tok: 4
    rope_theta: 150000
    rope_scaling: {rope_type: yarn, factor: 32.0, original_max_position_embeddings: 4096, truncate: false}
    quantization_config: {quant_method: mxfp4}

record:
  prompts: gsm8k_train
  tokens: 65536
gsm8k:
  data: hub
