"""Import this before ModelOpt 0.49, which scripts a gradient with a function that torch removed."""

import torch

vars(torch.jit).setdefault("script", lambda function: function)
