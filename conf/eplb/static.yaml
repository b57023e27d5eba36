# Experts are placed once, by their load, and the busiest get replicas.
name: static
slots: null      # in a layer, over all ranks; null is an eighth more than the experts
load: null       # SGLang's .json or .pt, or TensorRT-LLM's folder; null plans from `record`
placement: null  # a ready one: TensorRT-LLM's .yaml, SGLang's .json or .pt, or vLLM's .npz
nodes: 1         # with several, all copies of an expert stay on one
groups: null     # for a router that picks groups of experts: each group stays on one node
layer_updates_per_iter: 0
