# @package _global_
defaults:
  - /family/gpt_oss
  - override /quant: mxfp4
  - override /eplb: none

model:
  name: gpt_oss_120b
  path: openai/gpt-oss-120b
  config:
    num_hidden_layers: 36
    num_local_experts: 128

ranks: 1
