# No quantisation. A quantised source is dequantised.
name: bf16
formats:
  projection: bf16
  expert: bf16
