"""Log-probabilities of the model's own distribution, before temperature, top-k and top-p."""

from collections.abc import Callable
from itertools import batched

import torch
from torch import Tensor

from bringup.runtime.request import Score
from bringup.runtime.scheduler import Plan

_ROWS = 256  # of logits at a time: a whole step's would take gigabytes


def note_scores(
    plan: Plan, states: Tensor, sampled: list[int], logits: Callable[[Tensor], Tensor]
) -> None:
    """Gives each sequence the scores that it asks for. `states` is the step's [rows, hidden]."""
    wanted, row, samples = [], 0, iter(sampled)
    for sequence, start, count, does_sample in plan.decodes + plan.prefills:
        following = sequence.tokens[start + 1 : start + 1 + count] if sequence.scores_prompt else []
        targets = dict(enumerate(following))
        if does_sample:
            targets[count - 1] = next(samples)
        if sequence.request.sampling.logprobs is not None:
            wanted += [(row + i, token, sequence, start + i + 1) for i, token in targets.items()]
        row += count
    for part in batched(wanted, _ROWS):
        rows, tokens, sequences, positions = zip(*part, strict=True)
        logprobs = logits(states[list(rows)]).float().log_softmax(1)
        own = logprobs.gather(1, torch.tensor(tokens, device=states.device)[:, None])[:, 0].tolist()
        counts = [sequence.request.sampling.logprobs for sequence in sequences]
        values, ids = (each.tolist() for each in logprobs.topk(max(counts)))
        for i, (sequence, position) in enumerate(zip(sequences, positions, strict=True)):
            top = tuple(zip(ids[i], values[i], strict=True))[: counts[i]]
            sequence.scores[position] = Score(own[i], top)
