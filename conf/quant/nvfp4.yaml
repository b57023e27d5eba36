# NVFP4 in ModelOpt's layout, for the routed experts only, as in NVIDIA's Qwen3.5 releases.
name: nvfp4
formats:
  projection: bf16
  expert: nvfp4
rule: mse # or max, which gives ModelOpt's bytes
