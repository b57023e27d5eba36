import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bringup.errors import InputError
from bringup.runtime.tokenizer import Detokenizer, generate_tokenizer, read_tokenizer

TOKENIZER = generate_tokenizer(1000)
PIECES = st.text("ab é日😀\n", min_size=1, max_size=3)


def stream(ids, stop):
    detokenizer, text = Detokenizer(TOKENIZER, stop), ""
    for token in ids:
        text += detokenizer.push(token)
        if detokenizer.stopped:
            break
    return text + detokenizer.flush()


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.integers(0, 1005) | st.integers(0, 255), max_size=30))
def test_any_tokens_stream_to_their_whole_decoding(ids):
    assert stream(ids, ()) == TOKENIZER.decode(ids)


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.lists(PIECES, max_size=12).map("".join), st.lists(PIECES, min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string(text, stop):
    ids = TOKENIZER.encode(text)
    prefixes = (TOKENIZER.decode(ids[:count]) for count in range(len(ids) + 1))
    seen = next((prefix for prefix in prefixes if any(s in prefix for s in stop)), text)
    end = min((seen.index(s) for s in stop if s in seen), default=len(seen))
    assert stream(ids, stop) == seen[:end]


def test_only_the_start_of_a_stop_string_is_held_back():
    detokenizer = Detokenizer(TOKENIZER, ["QQR"])
    assert [detokenizer.push(i) for i in TOKENIZER.encode("xQQQy")] == ["x", "", "", "Q", "QQy"]


def test_generated_tokenizer_has_the_real_size_and_uses_all_of_it():
    tokenizer = generate_tokenizer(248_320)
    assert tokenizer.backend.get_vocab_size() == 248_320
    assert tokenizer.eos == {248_319}
    ids = list(range(256, 248_319, 997))
    assert tokenizer.encode(tokenizer.decode(ids)) == ids
    assert tokenizer.decode(tokenizer.encode("Grüße, 世界!")) == "Grüße, 世界!"


def test_ids_equal_transformers_and_every_eos_is_found(tmp_path):
    from transformers import AutoTokenizer

    backend = generate_tokenizer(1000).backend
    backend.enable_truncation(3)
    backend.enable_padding(length=64)
    backend.save(str(tmp_path / "tokenizer.json"))
    added = {"1000": {"content": "<think>", "special": False, "normalized": False}}
    files = {
        "tokenizer_config": {"eos_token": "<|endoftext|>", "added_tokens_decoder": added},
        "config": {"model_type": "granitemoe", "text_config": {"eos_token_id": 5}},
        "generation_config": {"eos_token_id": [0, 7]},
    }
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    ours, theirs = read_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    text = "<think> a cat , é<|endoftext|> ab"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == "<think> a cat , é ab"
    assert ours.eos == {0, 5, 7, 999}


def test_bad_input_is_named(tmp_path):
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        read_tokenizer(tmp_path)
    with pytest.raises(InputError, match="not valid Unicode"):
        TOKENIZER.encode("half a pair: \ud83d")
