import numpy as np
import pytest
import torch

from bringup.errors import InputError
from bringup.runtime.config import ModelSource
from bringup.runtime.record import record
from tests.checkpoints import architecture_of
from tests.tiny import END
from tests.tracing import random_prompts

PROMPTS = random_prompts([3, 90, 40, *[2] * 70], END)  # more than fit in one step


def recorded(saved, prompts):
    source = ModelSource(architecture_of(saved.fused), saved.fused)
    return record(source, prompts, "cpu", lambda done, total: None)


@torch.no_grad()
def test_load_and_ranges_match_transformers(qwen):
    layers = qwen.model.model.language_model.layers
    inputs = [[] for _ in layers]
    hooks = [
        layer.mlp.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0][0]))
        for layer, seen in zip(layers, inputs, strict=True)
    ]
    for prompt in PROMPTS:
        qwen.model(torch.tensor([prompt]))
    for hook in hooks:
        hook.remove()

    recording = recorded(qwen, PROMPTS)
    for index, (layer, seen) in enumerate(zip(layers, inputs, strict=True)):
        x = torch.cat(seen)
        load = (x @ layer.mlp.gate.weight.T).topk(3).indices.flatten().bincount().numpy()
        assert recording.load[index].sum() == load.sum()
        assert np.abs(recording.load[index] - load).sum() < 0.06 * load.sum()  # bf16 flips a few
        name = f"model.language_model.layers.{index}.mlp.shared_expert.gate_proj.weight"
        assert recording.ranges[name] == pytest.approx(x.abs().max().item(), rel=0.05)


def test_alternate_prompts_are_counted_apart(granite):
    halves = recorded(granite, PROMPTS).halves
    for half, prompts in zip(halves, (PROMPTS[::2], PROMPTS[1::2]), strict=True):
        alone = recorded(granite, prompts).load
        assert half.sum() == alone.sum()
        assert np.abs(half - alone).sum() < 0.02 * alone.sum()  # bf16 flips a few


def test_an_expert_that_was_never_routed_has_no_range(granite):
    recording, model = recorded(granite, [[5]]), architecture_of(granite.fused)
    for expert, tokens in enumerate(recording.load[0]):
        for weight in model.moe.expert(model.layer_name(0), model.hidden_size, expert):
            assert (weight.name in recording.ranges) == (tokens > 0)


def test_a_prompt_longer_than_the_model_takes_is_refused(granite):
    with pytest.raises(InputError, match="4097 tokens; the model takes 4096"):
        recorded(granite, [[1] * 4097])
