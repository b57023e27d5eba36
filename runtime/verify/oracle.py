"""transformers' own model in fp32, with the weights of one layer at a time.

It is told nothing of our `Architecture`: the config, names and layouts are read by transformers.
"""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from bringup.errors import InputError
from bringup.runtime.verify.stored import lazy_tensors


class Trace(NamedTuple):
    """One layer's values, for the tokens of all prompts end to end. [tokens, hidden] each."""

    before: Tensor
    mixer_input: Tensor
    between: Tensor  # the residual stream after the mixer
    experts_input: Tensor
    after: Tensor
    routes: Tensor | None = None  # [tokens, top_k] experts, unless the layer is dense


class Oracle:
    """Call `embed`, then `layer` for each in turn, then `logits`."""

    def __init__(self, folder: Path, prompts: list[list[int]], device: str) -> None:
        # What the loader's threads free stays in their own heaps, and adds up over the layers.
        os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
        # A model's module takes their kernels if it can import them, and those are not exact.
        for package in "fla", "causal_conv1d":
            sys.modules.setdefault(package, None)  # type: ignore[arg-type]
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        scheme = vars(config).pop("quantization_config", None) or {}
        with torch.device("meta"):
            self._model = AutoModelForCausalLM.from_config(
                config,
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
            ).eval()
        self._folder, self._device = folder, device
        self._layers = self._model.get_decoder().layers
        self._prompts = [torch.tensor([prompt], device=device) for prompt in prompts]
        self._stored: dict[int | None, dict[str, Any]] = {}  # by layer
        for name, lazy in lazy_tensors(folder, scheme.get("weight_block_size"), device).items():
            layer = re.search(r"\blayers\.(\d+)\.", name)
            self._stored.setdefault(int(layer[1]) if layer else None, {})[name] = lazy
        self._states: list[Tensor] = []  # [1, length, hidden] for each prompt
        self._arguments: dict[nn.Module, list[tuple[Any, Any]]] = {}  # for each prompt

    def embed(self) -> Tensor:
        """[tokens, hidden]. Also notes the masks and positions that the model gives each layer."""

        def note(layer: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self._arguments.setdefault(layer, []).append((args, kwargs))
            if layer is self._layers[0]:
                self._states.append(states)
            return states

        with self._without_layers(note):
            for prompt in self._prompts:
                self._model(prompt, use_cache=False, logits_to_keep=1)
        return torch.cat(self._states, dim=1)[0]

    def layer(self, index: int) -> Trace:
        layer, traces = self._layers[index], []
        first, second = layer.input_layernorm, layer.post_attention_layernorm
        experts = [part for name, part in layer.named_modules() if name.endswith(".experts")]
        with self._loaded(index, [layer]), _watching([first, second, *experts]) as seen:
            for prompt, (args, kwargs) in enumerate(self._arguments.pop(layer)):
                self._states[prompt] = after = layer(self._states[prompt], *args, **kwargs)
                norms = (x[0] for n in (first, second) for x in (seen[n].args[0], seen[n].output))
                traces.append((*norms, after[0], *(seen[part].args[1] for part in experts)))
        return Trace(*map(torch.cat, zip(*traces, strict=True)))

    def logits(self) -> Iterator[Tensor]:
        """[length, vocabulary] for each prompt, from the output of the latest layer."""
        states = iter(self._states)

        def resume(layer: nn.Module, given: Tensor, *_: Any, **__: Any) -> Tensor:
            return next(states) if layer is self._layers[0] else given

        with self._without_layers(resume):
            for prompt in self._prompts:
                yield self._model(prompt, use_cache=False).logits[0]

    @contextmanager
    def _without_layers(self, stand_in: Callable[..., Tensor]) -> Iterator[None]:
        """The model's own `forward` then applies whatever comes before and after its layers."""
        decoder = self._model.get_decoder()
        outer = [part for part in decoder.children() if part is not self._layers]
        for layer in self._layers:
            layer.forward = partial(stand_in, layer)
        with self._loaded(None, [*outer, self._model.get_output_embeddings()]):
            yield
        for layer in self._layers:
            del layer.forward

    @contextmanager
    def _loaded(self, layer: int | None, modules: Sequence[nn.Module]) -> Iterator[None]:
        model, parts = self._model, {part for module in modules for part in module.modules()}
        for part in parts:
            if part._non_persistent_buffers_set:  # computed, as rotary frequencies are
                model._init_weights(part.to_empty(device=self._device, recurse=False))
        rules: list[Any] = get_model_conversion_mapping(model)
        settings = LoadStateDictConfig(
            device_map={"": self._device}, dtype=torch.float32, weight_mapping=rules
        )
        info, _ = convert_and_load_state_dict_in_model(model, self._stored.get(layer, {}), settings)
        if layer is None:
            model.tie_weights(missing_keys=info.missing_keys)
        for name, tensor in model.state_dict().items():
            if tensor.is_meta and model.get_submodule(name.rpartition(".")[0]) in parts:
                raise InputError(f"transformers finds no {name} of its shape in {self._folder}")
        yield
        for module in modules:
            module.to("meta")


class _Call(NamedTuple):
    args: tuple[Tensor, ...]
    output: Tensor


@contextmanager
def _watching(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Module, _Call]]:
    """The latest call of each."""
    seen: dict[nn.Module, _Call] = {}

    def note(module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        seen[module] = _Call(args, output)

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note))
        yield seen
