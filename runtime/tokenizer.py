"""Text to token ids and back. Only a chat imports transformers, and with it torch."""

import inspect
import itertools
import string
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from bringup.errors import InputError
from bringup.runtime.config import ModelSource
from bringup.runtime.documents import read_json


class Chat(NamedTuple):
    messages: list[dict[str, str]]
    variables: Mapping[str, Any] = {}  # for the template, such as `enable_thinking`


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, eos: Iterable[int], folder: Path | None = None
    ) -> None:
        self.backend, self._folder = backend, folder
        self.eos = frozenset(eos)
        added = backend.get_added_tokens_decoder().items()
        self.special: dict[str, int] = {token.content: i for i, token in added if token.special}

    def ids(self, prompt: str | Chat | list[int]) -> list[int]:
        if isinstance(prompt, Chat):  # the template writes the special tokens itself
            return self.encode(self._render(prompt), add_special_tokens=False)
        return self.encode(prompt) if isinstance(prompt, str) else prompt

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            # Unlike `encode`, this releases the GIL and tracks no offsets.
            encode = self.backend.encode_batch_fast
            return encode([text], add_special_tokens=add_special_tokens)[0].ids
        except (TypeError, UnicodeError):
            raise InputError(f"the text {text[:40]!r} is not valid Unicode") from None

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens, and ids that only pad the embedding, have no text."""
        return self.backend.decode(ids, skip_special_tokens=True)

    def spell(self, ids: Sequence[int]) -> str:
        """With the special tokens."""
        return self.backend.decode(ids, skip_special_tokens=False)

    def _render(self, chat: Chat) -> str:
        if not self._folder or not self._with_template.chat_template:
            raise InputError("this model has no chat template")
        apply = self._with_template.apply_chat_template
        if taken := chat.variables.keys() & inspect.signature(apply).parameters:
            raise InputError(f"{min(taken)} is not a variable of the chat template")
        try:
            return apply(
                chat.messages, tokenize=False, add_generation_prompt=True, **chat.variables
            )
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template refused the messages: {error}") from None

    @cached_property
    def _with_template(self) -> Any:
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(str(self._folder), trust_remote_code=False)


class Detokenizer:
    """One completion's text, a token at a time, cut before the first stop string.

    Text is held back while it could still be half a character or the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = stop
        self._stream = decoders.DecodeStream(skip_special_tokens=True)
        self._ids: list[int] = []
        self._decoded = 0  # characters
        self._held = ""

    def push(self, token: int) -> str:
        self._ids.append(token)
        text = self._stream.step(self._tokenizer.backend, token) or ""
        self._decoded += len(text)
        return self._release(text) if self._stop else text

    def flush(self) -> str:
        """What was held back, once no more tokens will come."""
        if self.stopped:
            return ""
        return self._release(self._tokenizer.decode(self._ids)[self._decoded :]) + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = min((_partial_match(text, stop) for stop in self._stop), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; else the text's length."""
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


def load_tokenizer(model: ModelSource) -> Tokenizer:
    if isinstance(model.weights, Path):
        return read_tokenizer(model.weights)
    return generate_tokenizer(model.architecture.vocab_size)


def read_tokenizer(folder: Path) -> Tokenizer:
    file = folder / "tokenizer.json"
    try:
        backend = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"cannot read the tokenizer {file}: {error}") from None
    # As transformers does: ignore the saved truncation and padding, and add the config's tokens.
    backend.no_truncation()
    backend.no_padding()
    settings = _read_optional(folder / "tokenizer_config.json")
    added = settings.get("added_tokens_decoder", {})
    backend.add_tokens([tokenizers.AddedToken(**added[i]) for i in sorted(added, key=int)])

    name = settings.get("eos_token") or ""
    eos = [backend.token_to_id(name["content"] if isinstance(name, dict) else name)]
    config = _read_optional(folder / "config.json")
    generation = _read_optional(folder / "generation_config.json")
    for source in (generation, config, config.get("text_config") or {}):
        ids = source.get("eos_token_id")
        eos += ids if isinstance(ids, list) else [ids]
    return Tokenizer(backend, (i for i in eos if i is not None), folder)


def lacks_chat_template(model: ModelSource) -> bool:
    """Not until its tokenizer has been downloaded."""
    folder = model.weights
    if not isinstance(folder, Path) or not (folder / "tokenizer.json").exists():
        return False
    settings = _read_optional(folder / "tokenizer_config.json")
    return not (settings.get("chat_template") or any(folder.glob("chat_template.*")))


def _read_optional(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def generate_tokenizer(size: int) -> Tokenizer:
    """A byte-level BPE of the 256 bytes, the words " a", " b", ... " aa", ..., and an EOS."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if size <= len(alphabet):
        raise InputError(f"random weights need a vocabulary of over 256 tokens, not {size}")
    spellings = itertools.chain.from_iterable(
        itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1)
    )
    space = "\u0120"  # in the byte-level alphabet
    words = [space + "".join(s) for s in itertools.islice(spellings, size - len(alphabet) - 1)]
    vocab = {token: i for i, token in enumerate(alphabet + words)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, [(word[:-1], word[-1]) for word in words]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>"])
    return Tokenizer(backend, [size - 1])
