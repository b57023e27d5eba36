# MXFP4 routed experts, in compressed-tensors' mxfp4-pack-quantized layout.
name: mxfp4
formats:
  projection: bf16
  expert: mxfp4
