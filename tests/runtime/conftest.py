from typing import NamedTuple

import pytest

from tests.checkpoints import FP8, MXFP4, converted
from tests.tiny import save_tiny


class Saved(NamedTuple):
    model: object
    fused: object
    split: object
    fp8: object


def _save(family, root):
    model = save_tiny(family, root / "fused")
    save_tiny(family, root / "split", fused=False)
    fp8 = converted(root / "fused", root / "fp8", FP8, shard_bytes=400_000)
    return Saved(model, root / "fused", root / "split", fp8)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return _save("qwen3_5", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return _save("granite", tmp_path_factory.mktemp("granite"))


@pytest.fixture(scope="session")
def gpt_oss(tmp_path_factory):
    """The model, its bf16 checkpoint, and that in MXFP4."""
    root = tmp_path_factory.mktemp("gpt_oss")
    model = save_tiny("gpt_oss", root / "bf16")
    return model, root / "bf16", converted(root / "bf16", root / "mxfp4", MXFP4)


@pytest.fixture(params=["qwen", "granite"])
def saved(request):
    return request.getfixturevalue(request.param)
