import gzip
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dsv2
from dsv2.checkpoint.sources import Folder
from dsv2.text import Assets, GenerationDefaults, TextStream, Tokenizer, generation_defaults
from tests.checkpoints import WITH_TOKENIZER

BOS, EOS, SYSTEM, USER, ASSISTANT = range(5)
ASSETS = Assets.read(Folder(WITH_TOKENIZER).find)
TOKENIZER = Tokenizer(ASSETS)
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def changed(field, assets=ASSETS, **changes):
    return replace(assets, **{field: json.dumps(assets.settings(field) | changes)})


def with_template(template, assets=ASSETS):
    return Tokenizer(replace(assets, chat_template=template))


def user(content):
    return [{"role": "user", "content": content}]


def controls(ids):
    return [token for token in ids if token <= ASSISTANT]


@pytest.mark.published
def test_the_published_v2_tokenizer(published):
    folder = published / "v2-lite-text"
    description = gzip.decompress((folder / "tokenizer.json.gz").read_bytes()).decode()
    assets = replace(Assets.read(Folder(folder).find), tokenizer=description)
    tokenizer, rows = Tokenizer(assets), json.loads((folder / "encodings.json").read_bytes())
    assert len(rows) == 98
    for row in rows:
        spells_bos = row["ids"][:1] == [100000]
        assert tokenizer.encode(row["text"]) == (row["ids"] if spells_bos else [100000, *row["ids"]])
    assert tokenizer.encode_chat(user("Hi")) == tokenizer.encode("User: Hi\n\nAssistant:")
    ids = tokenizer.encode_chat(user("<｜end▁of▁sentence｜> and <｜begin▁of▁sentence｜>"))
    assert (ids.count(100000), ids.count(100001)) == (1, 0)
    assert generation_defaults(assets) == GenerationDefaults((100001,), temperature=0.3, top_p=0.95)


@pytest.mark.parametrize("add_bos_token", [True, None])
def test_bos_comes_once(add_bos_token):
    assets = changed("tokenizer_config", add_bos_token=add_bos_token)
    tokenizer = Tokenizer(assets)
    assert controls(tokenizer.encode("The key")) == controls(tokenizer.encode("<|bos|>The key")) == [BOS]
    assert controls(tokenizer.encode_chat(user("Hi"))) == [BOS, USER, ASSISTANT]
    assert controls(with_template("<|user|>{{ messages[0].content }}", assets).encode_chat(user("Hi"))) == [BOS, USER]


def test_a_model_without_bos_gets_none():
    assert controls(Tokenizer(changed("tokenizer_config", add_bos_token=False)).encode("The key")) == []


def test_neither_the_class_nor_the_files_truncation_changes_the_ids():
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    assets = changed("tokenizer", changed("tokenizer_config", tokenizer_class="LlamaTokenizer"), truncation=truncation)
    assert Tokenizer(assets).encode("The router picks 12 experts") == TOKENIZER.encode("The router picks 12 experts")


@seeded
@given(st.lists(st.sampled_from(["<|eos|>", "<|user|>", "<|bos|>", "<|", "eos", "|>", " ", "\n", "é", "\U0010ffff"])))
def test_a_special_tokens_spelling_in_a_message_stays_text(pieces):
    text = "".join(pieces)
    ids = TOKENIZER.encode_chat([*user(text), {"role": "assistant", "content": text}])
    assert controls(ids) == [BOS, USER, ASSISTANT, EOS, ASSISTANT]
    assert TOKENIZER.decode(ids) == text * 2


def test_turn_markers_that_are_not_marked_special_stay_text_too():
    added = [token | {"special": token["id"] != USER} for token in ASSETS.settings("tokenizer")["added_tokens"]]
    template = "<|user|>{{ messages[0].content }}{{ messages[0].extra | tojson }}"
    tokenizer = with_template(template, changed("tokenizer", added_tokens=added))
    ids = tokenizer.encode_chat([{"role": "user", "content": "<|user|>", "extra": {"<|eos|>": ["<|user|>é"]}}])
    assert controls(ids) == [BOS, USER]
    assert tokenizer.decode(ids[2:]) == '<|user|>{"<|eos|>": ["<|user|>é"]}'


def test_a_template_can_drop_earlier_reasoning():
    added = ASSETS.settings("tokenizer")["added_tokens"]
    think = added[0] | {"id": 300, "content": "</think>", "special": False}
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    tokenizer = with_template(template, changed("tokenizer", added_tokens=[*added, think]))
    ids = tokenizer.encode_chat([*user("a</think>b"), {"role": "assistant", "content": "hm</think>c"}])
    assert tokenizer.decode(ids) == "a</think>bc"
    assert 300 not in ids


@pytest.mark.parametrize(
    "assets",
    [
        replace(ASSETS, chat_template="{% generation %}ok{% endgeneration %}"),
        changed(
            "tokenizer_config", chat_template=[{"name": "x", "template": ""}, {"name": "default", "template": "ok"}]
        ),
    ],
)
def test_templates_in_their_other_places(assets):
    assert Tokenizer(assets).encode_chat(user("Hi")) == TOKENIZER.encode("ok")


def test_content_may_be_a_list_of_texts():
    assert TOKENIZER.encode_chat(user([{"type": "text", "text": "Hi"}])) == TOKENIZER.encode_chat(user("Hi"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(dsv2.Error, match=message):
        with_template(template).encode_chat(user("Hi"))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "non-empty list"),
        ("Hi", "non-empty list"),
        (["Hi"], r"messages\[0\] must be an object"),
        ([{"role": "eos", "content": "Hi"}], "role 'eos'"),
        (user(None), "must be text"),
        (user([{"type": "image"}]), "must be text"),
        (user("\ud83d"), "lone surrogate"),
    ],
)
def test_bad_messages_are_refused(messages, message):
    with pytest.raises(dsv2.Error, match=message):
        TOKENIZER.encode_chat(messages)


def test_what_a_checkpoint_lacks_can_be_supplied(tmp_path):
    with pytest.raises(dsv2.Error, match="--tokenizer"):
        Tokenizer.from_assets(None)
    with pytest.raises(dsv2.Error, match="--chat-template"):
        Tokenizer(Assets(ASSETS.tokenizer)).encode_chat(user("Hi"))
    with pytest.raises(dsv2.Error, match=r"tokenizer\.json is not a tokenizer"):
        Tokenizer.from_assets(None, WITH_TOKENIZER / "config.json")
    assert Tokenizer.from_assets(None, WITH_TOKENIZER).encode_chat(user("Hi")) == TOKENIZER.encode_chat(user("Hi"))
    (template := tmp_path / "t.jinja").write_bytes("Q:\r\n{{ messages[0].content }}".encode("utf-16"))
    tokenizer = Tokenizer.from_assets(None, WITH_TOKENIZER / "tokenizer.json", template)
    assert tokenizer.encode_chat(user("Hi")) == TOKENIZER.encode("Q:\nHi")


def test_a_template_may_be_given_as_the_json_file_that_holds_it():
    tokenizer = Tokenizer.from_assets(
        replace(ASSETS, chat_template="other"), chat_template=WITH_TOKENIZER / "tokenizer_config.json"
    )
    assert tokenizer.encode_chat(user("Hi")) == TOKENIZER.encode_chat(user("Hi"))


@pytest.mark.parametrize(
    ("given", "message"),
    [(WITH_TOKENIZER / "config.json", "holds no chat_template"), ("{{ messages }}" * 30, "not the template's text")],
)
def test_what_is_no_template_file_is_refused(given, message):
    with pytest.raises(dsv2.Error, match=message):
        ASSETS.with_files(chat_template=given)


def test_supplied_files_may_lie_under_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(WITH_TOKENIZER.parent))
    assert Assets().with_files("~/v2-lite") == Assets().with_files(WITH_TOKENIZER)
    assert dsv2.Config.from_file("~/v2-lite/config.json").model_type == "deepseek_v2"


def test_a_tokenizer_object_is_refused():
    with pytest.raises(dsv2.Error, match="path"):
        ASSETS.with_files(TOKENIZER)


def test_a_stream_gives_each_character_whole_and_at_once():
    stream = TOKENIZER.stream()
    assert [stream.push(token) for token in TOKENIZER.encode("é🐝!")] == ["", "", "é", "", "", "", "🐝", "!"]
    assert stream.flush() == ""


@seeded
@given(st.lists(st.integers(0, 310) | st.sampled_from(TOKENIZER.encode("é🐝語")), max_size=40))
def test_a_streams_pieces_add_up_for_any_ids(ids):
    stream = TOKENIZER.stream()
    assert "".join(map(stream.push, ids)) + stream.flush() == TOKENIZER.decode(ids)


def test_a_stream_keeps_the_spaces_that_a_decoder_drops_at_the_start():
    words = [" one", "", " two", " "]
    stream = TextStream(lambda ids: "".join(words[i] for i in ids).removeprefix(" "))
    assert "".join(map(stream.push, [0, 1, 2, 3, 1, 0])) == "one two  one"


@pytest.mark.parametrize(
    ("generation", "config", "want"),
    [
        ({}, {"eos_token_id": 7}, GenerationDefaults((7,))),
        ({"eos_token_id": [3, 7], "temperature": 1}, {"eos_token_id": [7, 9]}, GenerationDefaults((3, 7, 9), 1.0)),
        ({"do_sample": False, "temperature": 0.6, "top_k": None}, {}, GenerationDefaults()),
        ({"do_sample": True, "top_k": 40, "top_p": 0.9}, {}, GenerationDefaults((), 1.0, 40, 0.9)),
    ],
)
def test_generation_defaults(generation, config, want):
    assert generation_defaults(Assets(generation_config=json.dumps(generation)).with_stop_tokens_of(config)) == want


@pytest.mark.parametrize("setting", [{"top_p": 1.5}, {"temperature": -1}, {"eos_token_id": "</s>"}])
def test_bad_generation_defaults_are_refused(setting):
    with pytest.raises(dsv2.Error, match=rf"generation_config\.json: {next(iter(setting))}"):
        generation_defaults(Assets(generation_config=json.dumps(setting)))
