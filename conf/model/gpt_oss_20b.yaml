# @package _global_
defaults:
  - /family/gpt_oss
  - override /quant: mxfp4
  - override /eplb: none

model:
  name: gpt_oss_20b
  path: openai/gpt-oss-20b
  config:
    num_hidden_layers: 24
    num_local_experts: 32

ranks: 1
