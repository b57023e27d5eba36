"""Our engine as an lm-eval model, which prepares and ends generations as the `hf` backend does."""

from typing import NoReturn

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from bringup.errors import InputError
from bringup.runtime.config import Progress
from bringup.runtime.engine import Engine
from bringup.runtime.query import Completion, Query
from bringup.runtime.request import Sampling


class EngineModel(LM):
    def __init__(self, engine: Engine, progress: Progress) -> None:
        super().__init__()
        self.completions: dict[int, Completion] = {}  # by doc_id
        self.truncated = 0  # prompts that lost their start
        self._engine = engine
        self._progress = progress

    def generate_until(self, requests: list[Instance]) -> list[str]:
        queries = [self._query(*request.args) for request in requests]
        completions = self._engine.generate(queries, self._progress)
        self.completions.update(zip((each.doc_id for each in requests), completions, strict=True))
        return [completion.text for completion in completions]

    def loglikelihood(self, requests: list[Instance]) -> NoReturn:
        raise InputError("the engine returns no log-likelihoods, so it runs only generation tasks")

    loglikelihood_rolling = loglikelihood

    def _query(self, prompt: str, settings: dict[str, object]) -> Query:
        options = normalize_gen_kwargs(settings)
        max_tokens, max_length = options["max_gen_toks"], self._engine.info.max_length
        if (room := max_length - max_tokens) < 1:
            raise InputError(
                f"the task generates {max_tokens} tokens, which leaves no room for a prompt "
                f"within the engine's limit of {max_length}"
            )
        ids = self._engine.tokenizer.encode(prompt)
        self.truncated += len(ids) > room
        sampling = Sampling(max_tokens, options["temperature"])
        return Query(ids[-room:], sampling, tuple(options["until"]))
