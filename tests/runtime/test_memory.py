from bringup.runtime.memory import checkpoint_bytes, weight_bytes
from bringup.runtime.models import describe
from tests.checkpoints import FP8, MIXED, MXFP4, NVFP4, QWEN_35B, QWEN_397B


def test_bf16_is_two_bytes_for_each_published_parameter():
    assert checkpoint_bytes(describe(QWEN_35B), {}) == 2 * 34_660_610_688
    assert checkpoint_bytes(describe(QWEN_397B), {}) == 2 * 396_346_350_336


def test_a_rank_holds_only_its_slots():
    model = describe(QWEN_35B)
    whole, half = (weight_bytes(model, FP8, slots, "cuda", "bfloat16") for slots in (256, 128))
    assert whole == checkpoint_bytes(model, FP8)
    assert whole - half == 40 * 128 * 3 * (512 * 2048 + 4 * 16 * 2)


def test_cpu_and_float32_hold_weights_dequantised():
    model = describe(QWEN_35B)
    assert weight_bytes(model, FP8, 256, "cpu", "bfloat16") == 2 * 34_660_610_688
    assert weight_bytes(model, FP8, 256, "cuda", "float32") == 4 * 34_660_610_688


def test_a_gpu_holds_4_bit_experts_in_four_and_a_half_bits():
    model = describe(QWEN_35B)
    for formats in (NVFP4, MIXED, MXFP4):
        whole, half = (weight_bytes(model, formats, n, "cuda", "bfloat16") for n in (256, 128))
        assert whole - half == 40 * 128 * 3 * (512 * 2048 * 4.5 / 8 + 8)
