import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bringup.errors import InputError
from bringup.runtime.architecture import AttentionSpec
from bringup.runtime.models import describe
from tests.checkpoints import QWEN_35B
from tests.tiny import granite_config

TEXT = QWEN_35B["text_config"] | {"model_type": "qwen3_5_moe_text"}
GRANITE = granite_config().to_dict()


def test_every_fourth_layer_attends_unless_the_config_lists_them():
    model = describe(QWEN_35B)
    attending = [i for i, mixer in enumerate(model.mixers) if isinstance(mixer, AttentionSpec)]
    assert attending == list(range(3, 40, 4))
    assert model.mixers[3].rotary_size == 64
    assert describe(TEXT) == model


def test_rope_theta_in_either_spelling():
    old = GRANITE | {"rope_parameters": None, "rope_scaling": None, "rope_theta": 1500000}
    new = GRANITE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1.5e6}}
    assert describe(old).mixers[0].rope_theta == describe(new).mixers[0].rope_theta == 1.5e6


@pytest.mark.parametrize("config", [GRANITE, TEXT])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "unsupported architecture 'llama'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu', but only 'silu'"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type is 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.type is 'linear'"),
        ({"hidden_size": "128"}, "hidden_size is '128'"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "cannot share 3 KV heads"),
        ({"num_experts_per_tok": 300}, "cannot choose 300"),
    ],
)
def test_a_setting_that_cannot_run_is_named(config, change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        describe(config | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ({"linear_num_key_heads": 5}, "cannot share 5 key heads"),
        ({"layer_types": ["sliding_attention"] * 40}, "layer_types.0 is 'sliding_attention'"),
        ({"layer_types": ["full_attention"]}, "layer_types lists 1"),
        ({"attn_output_gate": False}, "text_config.attn_output_gate is False"),
        ({"mlp_only_layers": [0]}, "mlp_only_layers is [0]"),
        ({"partial_rotary_factor": 2}, "cannot rotate 512 of 256"),
    ],
)
def test_qwen_settings_that_cannot_run(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        describe(QWEN_35B | {"text_config": TEXT | change})


def test_a_missing_setting_is_named():
    with pytest.raises(InputError, match="text_config is missing"):
        describe({"model_type": "qwen3_5_moe"})


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from([GRANITE, TEXT, QWEN_35B]), st.data())
def test_any_value_gives_a_model_or_an_input_error(config, data):
    key = data.draw(st.sampled_from(sorted(config)))
    value = data.draw(st.sampled_from([None, True, 0, -1, 1, 7, 0.5, float("nan"), "x", [], {}]))
    with suppress(InputError):
        model = describe(config | {key: value})
        assert all(size > 0 for weight in model.weights(experts=[0]) for size in weight.shape)
