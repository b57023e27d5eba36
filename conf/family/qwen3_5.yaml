# @package _global_
# What the Qwen3.5 recipes share.
model:
  config:
    model_type: qwen3_5_moe
    text_config:
      vocab_size: 248320
      max_position_embeddings: 262144
      full_attention_interval: 4
      num_key_value_heads: 2
      head_dim: 256
      rope_parameters: {rope_theta: 10000000, partial_rotary_factor: 0.25}
      linear_num_key_heads: 16
      linear_key_head_dim: 128
      linear_value_head_dim: 128
      linear_conv_kernel_dim: 4
      rms_norm_eps: 1.0e-06

record:
  prompts: gsm8k_train
  tokens: 65536
bench:
  concurrency: 128
  requests: 256
  input_tokens: 2
  output_tokens: 512
  temperature: 1.0
  top_k: 20
  top_p: 0.95
gsm8k:
  data: hub
  protocol: chat
