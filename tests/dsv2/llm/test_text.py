"""Answers as text: streams, deltas and stop strings."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2.engine.request import Request, Tokens
from dsv2.llm.answer import Answer, StopStrings
from tests.checkpoints import CHECKPOINTS, WITH_TOKENIZER

PROMPT = "A prompt that is long enough to fill a page of the cache, and then a little more. " * 2
SETTINGS = {"temperature": 1, "seed": 1, "max_tokens": 40, "stop_tokens": ()}


@pytest.fixture(scope="module")
def whole(llm):
    return llm.generate([PROMPT], **SETTINGS)[0]


def test_a_stream_adds_up_to_the_text_and_the_text_to_the_tokens(llm, whole):
    pieces = list(llm.stream(PROMPT, **SETTINGS))
    assert len(pieces) > 5 and all(pieces)
    assert "".join(pieces) == whole.text == llm.decode(whole.token_ids)


def test_encode_gives_the_ids_that_generate_uses(llm, whole):
    assert llm.generate([llm.encode(PROMPT)], **SETTINGS) == [whole]
    assert llm.decode(np.array(llm.encode(PROMPT))) == PROMPT
    assert llm.decode(list(jnp.array(llm.encode(PROMPT)))) == PROMPT  # As [logits.argmax()] is.
    messages = [{"role": "user", "content": "Hi"}]
    assert llm.generate([llm.encode(messages)], **SETTINGS) == [llm.chat(messages, **SETTINGS)]


def test_a_character_split_over_tokens_comes_out_whole(llm):
    tokens = llm.tokenizer.encode("é😀", bos=False)
    request = Request([0], 1 + len(tokens), output=Tokens(tokens))
    answer = Answer(0, llm.prepare([0]), request, llm.tokenizer)
    answer.read()
    assert len(tokens) > 2 and [piece for piece in answer.pieces if piece] == ["é", "😀"]


def test_a_stop_token_ends_the_ids_and_is_not_in_the_text(llm, whole):
    at = next(i for i in range(5, 40) if whole.token_ids[i] not in whole.token_ids[:i])
    [done] = llm.generate([PROMPT], **SETTINGS | {"stop_tokens": [whole.token_ids[at]]})
    assert (done.token_ids, done.finish_reason) == (whole.token_ids[: at + 1], "stop")
    assert done.text == llm.decode(whole.token_ids[:at])


def test_a_stop_string_is_never_shown(llm, whole):
    stop = whole.text[12:18]
    [done] = llm.generate([PROMPT], stop=stop, **SETTINGS)
    assert (done.text, done.finish_reason) == (whole.text.partition(stop)[0], "stop")
    assert "".join(llm.stream(PROMPT, stop=["never", stop], **SETTINGS)) == done.text


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.text("ab", max_size=4), min_size=1), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_where_text_stops_does_not_depend_on_how_it_was_cut(pieces, stops):
    text = "".join(pieces)
    ends = (
        text[: end - len(s)]
        for end in range(len(text) + 1)
        for s in sorted(stops, key=len)[::-1]
        if text[:end].endswith(s)
    )
    watcher, shown = StopStrings(tuple(stops)), ""
    for number, piece in enumerate(pieces, 1):
        if not watcher.stopped:
            shown += watcher.push(piece, last=number == len(pieces))
    assert shown == next(ends, text)


def test_a_notebook_shows_the_text_as_text(whole):
    html = replace(whole, text="<script>alert(1)</script> & more")._repr_html_()
    assert "<script>" not in html and "&lt;script&gt;alert(1)&lt;/script&gt; &amp; more" in html


def test_a_model_keeps_the_tokenizer_that_was_supplied(llm):
    model = dsv2.LLM(CHECKPOINTS / "v2", tokenizer=WITH_TOKENIZER).model
    assert dsv2.LLM(model).encode(PROMPT) == llm.encode(PROMPT)
    assert llm.stop_tokens == {1}
