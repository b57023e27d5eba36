# @package _global_
# Any checkpoint of a supported family. Set model.path to its folder or hub id.
defaults:
  - override /quant: source

model:
  name: custom

gsm8k:
  data: hub
