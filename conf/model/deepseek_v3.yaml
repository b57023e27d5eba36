# @package _global_
defaults:
  - override /quant: source # published in block FP8
  - override /eplb: static

model:
  name: deepseek_v3
  path: deepseek-ai/DeepSeek-V3
  config:
    model_type: deepseek_v3
    vocab_size: 129280
    max_position_embeddings: 163840
    hidden_size: 7168
    num_hidden_layers: 61
    first_k_dense_replace: 3
    intermediate_size: 18432
    num_attention_heads: 128
    q_lora_rank: 1536
    kv_lora_rank: 512
    qk_nope_head_dim: 128
    qk_rope_head_dim: 64
    v_head_dim: 128
    rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096, mscale: 1.0, mscale_all_dim: 1.0}
    n_routed_experts: 256
    n_shared_experts: 1
    n_group: 8
    topk_group: 4
    num_experts_per_tok: 8
    routed_scaling_factor: 2.5
    moe_intermediate_size: 2048
    quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}

ranks: 8
record:
  prompts: gsm8k_train
  tokens: 65536
gsm8k:
  data: hub
