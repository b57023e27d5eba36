"""Continuous batching: which tokens of which sequences run next. No tensors.

A step is planned before the previous one's tokens are known, so a decoding sequence's next input
may still be on the device. The scheduler alone takes and frees slots and pages.
"""

import random
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from bringup.kernels.sizes import PAGE
from bringup.runtime.cache import Capacity, Pool
from bringup.runtime.request import Finish, Request, Score, Token


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and the outputs that have come back
    rng: random.Random
    length: int  # as `len(tokens)`, plus outputs still on their way
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    prompt_end: int = 0  # how many tokens it prefills; more than the prompt after a preemption
    computed: int = 0  # tokens whose step has been planned
    scores: dict[int, Score] = field(default_factory=dict)  # by position, until they are sent

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.score_prompt and len(self.tokens) == len(self.request.prompt)

    @property
    def last_length(self) -> int:
        return len(self.request.prompt) + self.request.sampling.max_tokens


class Work(NamedTuple):
    """One sequence's part in a step."""

    sequence: Sequence
    start: int
    rows: int
    samples: bool


class Plan(NamedTuple):
    decodes: list[Work]
    prefills: list[Work]

    @property
    def rows(self) -> int:
        return len(self.decodes) + sum(work.rows for work in self.prefills)

    @property
    def sampled(self) -> list[Sequence]:
        return [work.sequence for work in self.decodes + self.prefills if work.samples]

    @property
    def is_scored(self) -> bool:
        works = self.decodes + self.prefills
        return any(work.sequence.request.sampling.logprobs is not None for work in works)


class Scheduler:
    def __init__(self, capacity: Capacity, max_step_tokens: int) -> None:
        self._slots, self._pages = Pool(capacity.slots), Pool(capacity.pages)
        self._max_step_tokens = max_step_tokens
        self._live: dict[int, Sequence] = {}
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first

    def add(self, request: Request) -> None:
        rng = random.Random(request.sampling.seed)
        sequence = Sequence(request, list(request.prompt), rng, len(request.prompt))
        self._live[request.id] = sequence
        self._waiting.append(sequence)

    def remove(self, request_id: int) -> None:
        if (sequence := self._live.pop(request_id, None)) is None:
            return
        if sequence in self._running:
            self._release(sequence)
        elif sequence in self._waiting:
            self._waiting.remove(sequence)

    def plan(self) -> Plan:
        """Every running sequence decodes, and prompts fill the rest of the step, oldest first."""
        self._grow_pages()
        decodes = [self._advance(s, 1) for s in self._running if s.computed >= s.prompt_end]
        budget = self._max_step_tokens - len(decodes)
        prompts = deque(s for s in self._running if s.computed < s.prompt_end)
        prefills = []
        while budget > 0 and (sequence := prompts.popleft() if prompts else self._admit()):
            count = min(budget, sequence.prompt_end - sequence.computed)
            prefills.append(self._advance(sequence, count))
            budget -= count
        return Plan(decodes, prefills)

    def settle(self, sequences: list[Sequence], token_ids: list[int]) -> list[Token]:
        """Takes the tokens that a step sampled, and drops those of sequences that have ended."""
        tokens = []
        for sequence, token_id in zip(sequences, token_ids, strict=True):
            request = sequence.request
            if self._live.get(request.id) is not sequence:
                continue
            scores: tuple[Score, ...] = ()
            if request.sampling.logprobs is not None:
                first = 1 if sequence.scores_prompt else len(sequence.tokens)
                scores = tuple(map(sequence.scores.pop, range(first, len(sequence.tokens) + 1)))
            sequence.tokens.append(token_id)
            finish: Finish | None = None
            if token_id in request.sampling.stop_tokens:
                finish = "stop"
            elif len(sequence.tokens) == sequence.last_length:
                finish = "length"
            if finish:
                self.remove(request.id)
            tokens.append(Token(request.id, token_id, finish, scores))
        return tokens

    def _advance(self, sequence: Sequence, count: int) -> Work:
        start = sequence.computed
        sequence.computed += count
        samples = sequence.computed == sequence.length
        sequence.length += samples
        return Work(sequence, start, count, samples)

    def _grow_pages(self) -> None:
        """Finds room for each sequence's next token, at the cost of the youngest if need be."""
        for sequence in [s for s in self._running if s.length == s.last_length]:
            self._release(sequence)  # its last token is on its way
        for sequence in [s for s in self._running if s.computed == len(s.pages) * PAGE]:
            while not self._pages and sequence.pages:
                # Recurrent state cannot be rewound, so a preempted sequence starts over.
                self._waiting.appendleft(self._running[-1])
                self._release(self._running[-1])
            if sequence.pages:
                sequence.pages += self._pages.take(1)

    def _admit(self) -> Sequence | None:
        if not self._waiting or not self._slots:
            return None
        sequence = self._waiting[0]
        pages = -(-sequence.length // PAGE)
        # A page to spare for each running sequence keeps a newcomer from being preempted at once.
        if sequence.length > len(sequence.tokens) or pages + len(self._running) > len(self._pages):
            return None
        (sequence.slot,), sequence.pages = self._slots.take(1), self._pages.take(pages)
        sequence.computed, sequence.prompt_end = 0, sequence.length
        self._running.append(self._waiting.popleft())
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self._slots.give_back([sequence.slot])
        self._pages.give_back(sequence.pages)
        sequence.pages = []
