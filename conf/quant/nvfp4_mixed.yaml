# NVFP4 experts and FP8 projections, in ModelOpt's mixed-precision layout.
name: nvfp4_mixed
formats:
  projection: fp8_tensor # one scale a matrix: engines share no layout for block FP8 beside NVFP4
  expert: nvfp4
rule: mse # or max, which gives ModelOpt's bytes
