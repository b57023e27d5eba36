import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from bringup.kernels.ops import REFERENCE
from bringup.kernels.sample import Draws
from tests.kernels.harness import DEVICE, GPU, TRITON, normal, on_gpu


def draws_of(settings, device):
    temperature, top_k, top_p, uniform = torch.tensor(settings, device=device).T.contiguous()
    return Draws(temperature, top_k.int(), top_p, uniform)


@given(
    seed=st.integers(0, 999),
    temperature=st.floats(0.25, 2),
    top_k=st.integers(2, 12),
    top_p=st.floats(0.125, 1),
)
def test_the_reference_draws_from_transformers_distribution(seed, temperature, top_k, top_p):
    torch.manual_seed(seed)
    logits = scores = torch.randn(1, 12)
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)
    for warper in warpers:
        scores = warper(None, scores)
    evenly = draws_of([(temperature, top_k, top_p, (i + 0.5) / 50) for i in range(50)], "cpu")
    shares = REFERENCE.sample(logits.expand(50, -1), evenly).bincount(minlength=12) / 50
    torch.testing.assert_close(shares, scores.softmax(1)[0], rtol=0, atol=1 / 50)
    assert not shares[scores[0].isinf()].any()


@pytest.mark.parametrize(("vocabulary", "repeats"), [(300, 1), on_gpu(49155, 8), on_gpu(248320, 8)])
def test_triton_matches_the_reference(vocabulary, repeats):
    cuts = [(1, 1.0), (2, 1.0), (20, 0.95), (vocabulary, 0.5), (vocabulary, 1.0), (200, 1e-6)]
    settings = [(0.7, k, p, 0 if k == 1 else torch.rand(()).item()) for k, p in cuts * repeats]
    draws = draws_of(settings, DEVICE)
    logits = normal(len(settings), vocabulary, std=4)
    logits[1] -= 100  # negative floats sort backwards as bits
    assert torch.equal(TRITON.sample(logits, draws), REFERENCE.sample(logits, draws))


def test_a_temperature_past_fp32_draws_evenly():
    draws = draws_of([(torch.inf, 300, 1, 0.305), (torch.inf, 300, 1, 0.905)], DEVICE)
    assert TRITON.sample(normal(2, 300), draws).tolist() == [91, 271]


@pytest.mark.parametrize("value", [0.0, *[torch.nan] * GPU])
def test_flat_logits_still_give_a_token(value):
    logits = torch.full_like(normal(2, 300), value)
    tokens = TRITON.sample(logits, draws_of([(1, 1, 1, 0), (1, 5, 0.9, 0.999)], DEVICE))
    assert tokens[0] == 0 and 0 <= tokens[1] < 300
