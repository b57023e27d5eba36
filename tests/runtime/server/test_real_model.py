"""Chats and log-probabilities, through the `openai` package, against transformers."""

import contextlib

import openai
import pytest
import torch
from transformers import AutoTokenizer

from bringup.runtime.config import EngineConfig, ModelSource
from bringup.runtime.engine import Engine
from bringup.runtime.models import describe
from bringup.runtime.server.app import serving
from tests.tiny import save_tiny
from tests.tracing import random_prompts

pytestmark = pytest.mark.xdist_group("real_model")
MESSAGES = [{"role": "system", "content": "Sé"}, {"role": "user", "content": "2 + 2?"}]


class Served:
    """Steps and caches so small that prompts are chunked, and sequences queue and are preempted."""

    def __init__(self, folder, stack):
        self.model = save_tiny("qwen3_5", folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        source = ModelSource(describe(self.model.config.to_dict()), folder)
        config = EngineConfig(source, 2, dtype="float32", max_step_tokens=48, cache_tokens=256)
        self.run = (engine := stack.enter_context(Engine(config))).run
        inner = contextlib.AsyncExitStack()
        url = self.run(inner.enter_async_context(serving(engine, "tiny")))
        stack.callback(lambda: self.run(inner.aclose()))
        self.client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none")

    @torch.no_grad()
    def greedy(self, prompt, count):
        """All the tokens, and the log-probabilities that follow each but the last."""
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        ids = self.model.generate(torch.tensor([prompt]), **options)
        return ids[0], self.model(ids[:, :-1]).logits[0].log_softmax(1)

    def chunks(self, request):
        async def read():
            return [chunk.choices[0] async for chunk in await request]

        return self.run(read())


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Served(tmp_path_factory.mktemp("tiny"), stack)


def test_logprobs_of_prompts_and_outputs_equal_transformers(served):
    prompts = random_prompts([120, 110, 60, 60, 1, 50], 256)
    options = {"model": "tiny", "prompt": prompts, "max_tokens": 20, "temperature": 0}
    options |= {"logprobs": 2, "echo": True, "extra_body": {"ignore_eos": True}}
    choices = served.run(served.client.completions.create(**options)).choices
    chunks = served.chunks(served.client.completions.create(**options, stream=True))
    for prompt, choice in zip(prompts, choices, strict=True):
        ids, expected = served.greedy(prompt, 20)
        first, *own = choice.logprobs.token_logprobs
        assert first is None
        assert own == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
        assert choice.text.startswith(served.tokenizer.decode(prompt))
        parts = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        offsets = [offset for part in parts for offset in part.logprobs.text_offset]
        assert offsets == choice.logprobs.text_offset


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_chat_follows_the_models_template(served, variables):
    options = {"model": "tiny", "messages": MESSAGES, "max_completion_tokens": 6, "temperature": 0}
    options |= {"logprobs": True, "top_logprobs": 3}
    options["extra_body"] = {"chat_template_kwargs": variables, "ignore_eos": True}
    whole = served.run(served.client.chat.completions.create(**options))
    chunks = served.chunks(served.client.chat.completions.create(**options, stream=True))
    prompt = served.tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False, **variables
    )
    ids, expected = served.greedy(prompt, 6)
    text = served.tokenizer.decode(ids[-6:], skip_special_tokens=True)
    assert (whole.usage.prompt_tokens, whole.choices[0].message.content) == (len(prompt), text)
    assert "".join(chunk.delta.content for chunk in chunks) == text
    assert [chunk.delta.role for chunk in chunks] == ["assistant", *[None] * 5]
    tops = [[top.logprob for top in e.top_logprobs] for e in whole.choices[0].logprobs.content]
    torch.testing.assert_close(torch.tensor(tops), expected[-6:].topk(3).values, atol=1e-4, rtol=0)


def test_a_client_cannot_bring_a_template_of_its_own(served):
    body = {"chat_template_kwargs": {"chat_template": "x"}}
    request = served.client.chat.completions.create(
        model="tiny", messages=MESSAGES, extra_body=body
    )
    with pytest.raises(openai.BadRequestError, match="chat_template is not a variable"):
        served.run(request)
