import pytest
import torch
from transformers import AutoModelForCausalLM

from bringup.errors import InputError
from bringup.runtime.models import describe
from tests.checkpoints import BF16, FP8, converted, tensors_of
from tests.runtime.test_rank import PROMPTS, assert_matches, config_of
from tests.tiny import qwen3_config, save_tiny
from tests.tracing import trace


@pytest.mark.parametrize(("fused", "step_tokens"), [(True, 512), (False, 7)])
def test_logits_match_transformers(tmp_path, fused, step_tokens):
    model = save_tiny("qwen3", tmp_path, fused)
    assert_matches(trace(config_of(tmp_path, max_step_tokens=step_tokens), PROMPTS, 5), model)


def test_transformers_reads_our_fp8_as_we_do(tmp_path):
    save_tiny("qwen3", tmp_path / "bf16")
    folder = converted(tmp_path / "bf16", tmp_path / "fp8", FP8)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float()
    ((tokens, logits, _),) = trace(config_of(folder), PROMPTS[4:], 1)
    torch.testing.assert_close(
        logits, theirs(torch.tensor([tokens[:-1]])).logits[0], atol=0.03, rtol=0
    )


def test_bf16_output_keeps_experts_apart_as_the_release_does(tmp_path):
    save_tiny("qwen3", tmp_path / "split", fused=False)
    save_tiny("qwen3", tmp_path / "fused")
    output = converted(tmp_path / "fused", tmp_path / "output", BF16)
    torch.testing.assert_close(tensors_of(output), tensors_of(tmp_path / "split"), rtol=0, atol=0)


def test_routing_weights_that_are_not_normalised_are_refused():
    with pytest.raises(InputError, match="norm_topk_prob is False"):
        describe(qwen3_config(norm_topk_prob=False).to_dict())
