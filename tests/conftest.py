import os

import torch
from hypothesis import settings

import tests.shims  # noqa: F401

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
