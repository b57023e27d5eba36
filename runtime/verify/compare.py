"""Measures the runtime against transformers, holding one layer of either at a time.

Each block is given transformers' input, so that its error is its own. The runtime also runs on its
own outputs from end to end, as it does in an engine.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from bringup.errors import InputError
from bringup.kernels.terms import Terms
from bringup.runtime.config import EngineConfig, Progress
from bringup.runtime.layers.block import Block, Stream
from bringup.runtime.layers.builder import Builder
from bringup.runtime.layers.moe import Moe
from bringup.runtime.model import Embedding, Head
from bringup.runtime.rank import builder
from bringup.runtime.verify.oracle import Oracle, Trace
from bringup.runtime.walk import Walk

DECODED = 12  # of each prompt's tokens; DeltaNet writes its state in every eighth step


@torch.inference_mode()
def compare(
    engine: EngineConfig, reference: Path, prompts: list[list[int]], progress: Progress
) -> dict[str, float]:
    """The figures that `verdict` judges. transformers reads the checkpoint `reference`."""
    build = builder(engine, 0, torch.device(engine.device), max(map(len, prompts)))
    oracle, ours = Oracle(reference, prompts, engine.device), _Runtime(build, prompts)
    found = {"embedding": ours.embedding(oracle.embed())}
    for layer in range(layers := build.architecture.layers):
        trace = oracle.layer(layer)
        found |= {f"{name}/{layer}": value for name, value in ours.layer(layer, trace).items()}
        progress(layer + 1, layers)
    found |= ours.head(trace.after, oracle)
    return {name: math.inf if math.isnan(value) else value for name, value in found.items()}


class _Runtime:
    """Tensors are [tokens, ...], over all prompts end to end, but for those of one step."""

    def __init__(self, build: Builder, prompts: list[list[int]]) -> None:
        self._build, self._walk = build, Walk(build, prompts, DECODED)
        self._lengths, steps = [*map(len, prompts)], self._walk.steps
        self._places = [torch.from_numpy(step.places).to(build.device) for step in steps]
        self._order = torch.cat(self._places).argsort()
        rows = (torch.arange(len(step.tokens)) < len(step.batch.ages) for step in steps)
        self._decoded = self._join([decoded.to(build.device) for decoded in rows])
        embedding = Embedding(build)
        self._streams = [embedding(step.tokens) for step in steps]

    def embedding(self, theirs: Tensor) -> float:
        return self._error(self._join([stream.residual for stream in self._streams]), theirs)

    def layer(self, index: int, theirs: Trace) -> dict[str, float]:
        block = Block(index, self._build)
        mixer_input, mixed, experts_input, fed, *served = self._apart(block, theirs)
        found = {
            "mixer_norm": self._error(mixer_input, theirs.mixer_input),
            "mixer": self._error(mixed, theirs.between - theirs.before),
            "experts_norm": self._error(experts_input, theirs.experts_input),
        }
        alike = None
        if served:
            if theirs.routes is None:
                raise InputError(f"layer {index} has no module named experts in transformers")
            shared = (served[0][:, :, None] == theirs.routes[:, None]).any(1)  # [tokens, top_k]
            found["routing"] = 1 - shared.float().mean().item()
            alike = shared.all(1)  # a near tie that falls the other way is no fault of the experts
        found["experts"] = self._error(fed, theirs.after - theirs.between, alike)
        return found | {"stream": self._error(self._advance(block), theirs.after)}

    def head(self, last: Tensor, oracle: Oracle) -> dict[str, float]:
        head = Head(self._build)

        def states(streams: Sequence[Stream]) -> tuple[Tensor, ...]:
            normed = [head.states(stream) for stream in streams]
            return self._join(normed).split(self._lengths)

        given, own = states([*map(Stream, self._split(last))]), states(self._streams)
        results = []
        for logits, *each in zip(oracle.logits(), given, own, strict=True):
            forced, free = (head.logits(x).float() for x in each)
            theirs, ours = logits.log_softmax(1), free.log_softmax(1)
            kl = (theirs.exp() * (theirs - ours)).sum(1)
            agree = (theirs.argmax(1) == ours.argmax(1)).float()
            results.append(((forced - logits).norm(dim=1), logits.norm(dim=1), kl, agree))
        misses, sizes, kl, agree = map(torch.cat, zip(*results, strict=True))
        error = self._relative(misses, sizes)
        return {
            "head": error,
            "kl": kl.mean().clamp(min=0).item(),
            "top_token_agreement": agree.mean().item(),
        }

    def _apart(self, block: Block, theirs: Trace) -> list[Tensor]:
        """Each block's output on transformers' stream, then the routes if there are any."""
        norm, cache, results = self._build.ops.add_norm, self._walk.cache(block), []
        inputs = self._split(theirs.before), self._split(theirs.between)
        for step, before, between in zip(self._walk.steps, *inputs, strict=True):
            x, y = norm(before, (), block.mixer_norm)[1], norm(between, (), block.moe_norm)[1]
            mixed = self._added([block.mixer(x, cache, step.batch)], block)
            fed = self._added(block.moe(y, step.batch), block)
            served = [block.moe.served] if isinstance(block.moe, Moe) else []
            results.append((x.values, mixed, y.values, fed, *served))
        return [self._join(each) for each in zip(*results, strict=True)]

    def _advance(self, block: Block) -> Tensor:
        """Takes the runtime's own stream through the layer."""
        cache, pairs = self._walk.cache(block), zip(self._streams, self._walk.steps, strict=True)
        self._streams = [block(stream, cache, step.batch) for stream, step in pairs]
        norm = self._build.ops.add_norm
        return self._join([norm(*stream, block.moe_norm)[0] for stream in self._streams])

    def _added(self, branches: Sequence[Terms], block: Block) -> Tensor:
        """What a block's output adds to the residual stream."""
        rows, _, hidden = branches[0].values.shape
        zeros = torch.zeros(rows, hidden, dtype=self._build.dtype, device=self._build.device)
        return self._build.ops.add_norm(zeros, branches, block.moe_norm)[0]

    def _error(self, ours: Tensor, theirs: Tensor, counted: Tensor | None = None) -> float:
        return self._relative((ours - theirs).norm(dim=1), theirs.norm(dim=1), counted)

    def _relative(self, misses: Tensor, sizes: Tensor, counted: Tensor | None = None) -> float:
        """The root mean square over tokens: of the prefilled or the decoded, whichever is worse.

        Tokens count alike, since a few can be thousands of times the size of the rest.
        """
        squares = (misses / sizes.clamp(min=sizes.median()).clamp(min=1e-30)).square()
        phases = (self._decoded, ~self._decoded)
        groups = [rows if counted is None else rows & counted for rows in phases]
        means = [squares[rows].sum() / rows.sum().clamp(min=1) for rows in groups]
        return torch.stack(means).max().sqrt().item()

    def _split(self, values: Tensor) -> list[Tensor]:
        return [values[places].to(self._build.dtype) for places in self._places]

    def _join(self, by_step: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(by_step))[self._order]
