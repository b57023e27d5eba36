# Block FP8 as Qwen publishes it. Embeddings, head, norms, routers and gates stay as stored.
name: fp8
formats:
  projection: fp8  # attention, DeltaNet and the shared expert
  expert: fp8      # the routed experts
