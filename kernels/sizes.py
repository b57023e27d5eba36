"""The sizes that set a cache's layout. Imports no torch, so that a dry run can use them."""

PAGE = 64  # tokens in a page of the KV cache
JOURNAL = 8  # DeltaNet decode steps between two writes of the state, on the GPU
