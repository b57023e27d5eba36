"""The inner loop of a Triton GEMM, in one file for each way that weights are held.

The dense and expert kernels are written once, and are handed one of these files' functions:

- `pack(parts, dtype)`: matrices of equal K, one below the other, as tiles and then any scales.
- `empty(rows, K, like)`: room for activations, in the form that `multiply` reads.
- `ready(x)`: activations in that form, if they are at hand.
- `store(Out, values [n, w], rows [n], group, live [n], K)`: writes one group of w channels in that
  form. For FP8, w is 128.
- `multiply(X, rows [n], W, first, K, BLOCK_N, TWIN)`: two [n, BLOCK_N] fp32 products, with the
  weight rows from `first` on and, if `TWIN` is set, with those that many rows further on.
  A row of -1 reads as zeros: loading one real row many times is slow.
"""
