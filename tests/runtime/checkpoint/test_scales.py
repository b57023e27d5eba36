import re

import pytest
import torch

from bringup.errors import InputError
from bringup.runtime.checkpoint.files import audit
from bringup.runtime.checkpoint.scales import audit_scales
from tests.checkpoints import MIXED, MXFP4, architecture_of, converted, rewrite

EXPERT = "model.layers.1.block_sparse_moe.experts.7.up_proj"
Q = "model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def folders(granite, tmp_path_factory):
    mixed, mxfp4 = (
        converted(granite.fused, tmp_path_factory.mktemp("fp4"), f) for f in (MIXED, MXFP4)
    )
    return {"fp8": granite.fp8, "mixed": mixed, "mxfp4": mxfp4}


def check(folder):
    audit(folder, architecture_of(folder))
    audit_scales(folder, architecture_of(folder))


def plant(name, value):
    """In the tensor's last element. Bytes are given by their bits."""

    def change(tensors):
        tensor = tensors[name]
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[-1] = value

    return change


def test_what_we_write_passes_in_silence(folders, caplog):
    for folder in folders.values():
        check(folder)
    assert not caplog.text


@pytest.mark.parametrize(
    ("format", "name", "value"),
    [
        *(("mixed", f"{EXPERT}.weight_scale", bits) for bits in (0x7F, 0xFF, 0xB0)),
        *(("mixed", f"{EXPERT}.weight_scale_2", v) for v in (torch.nan, torch.inf, 0, -1)),
        ("mixed", f"{Q}.weight_scale", 0),
        ("mxfp4", f"{EXPERT}.weight_scale", 0xFF),
        *(("fp8", f"{Q}.weight_scale_inv", value) for value in (torch.nan, torch.inf, 0)),
    ],
)
def test_an_unsound_scale_is_named(folders, tmp_path, format, name, value):
    with pytest.raises(InputError, match=f"the scale {name} is {'NaN' if value else 'zero'}"):
        check(rewrite(folders[format], tmp_path, plant(name, value)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}.weight_scale"), f"{EXPERT}.weight_scale is missing"),
        (lambda t: t.pop(f"{EXPERT}.weight_scale_2"), f"{EXPERT}.weight_scale_2 or"),
        (lambda t: t.update({f"{EXPERT}.weight_scale_2": torch.ones(2)}), "_2 has shape [2]"),
        (lambda t: t.update({f"{EXPERT}.input_scale": torch.ones(2)}), "input_scale has shape"),
        (lambda t: t.update({(n := f"{EXPERT}.weight_scale"): t[n].T}), "has shape [8, 128]"),
        (lambda t: t.update({f"{EXPERT}.pre_quant_scale": torch.ones(128)}), "does not use"),
    ],
)
def test_a_missing_misshapen_or_unknown_scale_is_named(folders, tmp_path, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check(rewrite(folders["mixed"], tmp_path, change))


@pytest.mark.parametrize(
    "change",
    [
        plant(f"{EXPERT}.weight_scale", 0),
        plant(f"{EXPERT}.input_scale", 0),
        lambda tensors: tensors.pop(f"{EXPERT}.input_scale"),
    ],
)
def test_a_scale_that_spoils_no_other_weight_is_named_in_a_warning(
    folders, tmp_path, caplog, change
):
    check(rewrite(folders["mixed"], tmp_path, change))
    assert EXPERT in caplog.text
