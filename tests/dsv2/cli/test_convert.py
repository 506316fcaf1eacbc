import json

import pytest

import dsv2
from dsv2.cli import main
from dsv2.text import Tokenizer
from tests.checkpoints import ADAPTERS, CHECKPOINTS, WITH_TOKENIZER
from tests.dsv2.checkpoint.weights import bits


def convert(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["convert", *map(str, arguments)])
    return ending.value.code


def test_convert_expands_fp8_and_adds_a_tokenizer(tmp_path, capsys):
    source = CHECKPOINTS / "v3-fp8"
    assert convert("--model", source, tmp_path, "--dtype", "float32", "--tokenizer", WITH_TOKENIZER, "--json") == 0
    assert json.loads(capsys.readouterr().out)["dtype"] == "float32"
    model = dsv2.load(tmp_path)
    assert bits(model) == bits(dsv2.load(source, dtype="float32"))
    assert Tokenizer(model.assets).encode_chat([{"role": "user", "content": ""}]) == [0, 3, 4]


def test_a_taken_folder_is_refused_before_the_model_is_opened(tmp_path, capsys):
    assert convert(WITH_TOKENIZER, tmp_path) == 0
    assert convert(tmp_path / "absent", tmp_path) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert convert(tmp_path, tmp_path, "--dtype", "float32", "--overwrite") == 0
    assert bits(dsv2.load(tmp_path)) == bits(dsv2.load(WITH_TOKENIZER, dtype="float32"))


def test_convert_quantises(tmp_path, capsys):
    assert convert(WITH_TOKENIZER, tmp_path, "--quantize", "int8") == 0
    assert "with int8 weights" in capsys.readouterr().out
    saved = bits(dsv2.load(tmp_path))
    assert saved == bits(dsv2.load(WITH_TOKENIZER, quantize="int8")) and saved != bits(dsv2.load(WITH_TOKENIZER))


def test_two_models_are_refused(tmp_path, capsys):
    assert convert("--model", WITH_TOKENIZER, WITH_TOKENIZER, tmp_path) == 2
    assert "one model" in capsys.readouterr().err


@pytest.mark.parametrize("format", ["safetensors", "peft"])
def test_convert_writes_for_other_tools(format, tmp_path, capsys):
    adapter = ADAPTERS / "patterns"
    dsv2.save(dsv2.load(WITH_TOKENIZER, adapter=adapter), tmp_path / "python", format=format)
    assert convert(WITH_TOKENIZER, tmp_path / "command", "--adapter", adapter, "--format", format, "--json") == 0
    assert json.loads(capsys.readouterr().out)["format"] == format
    [ours], [theirs] = ((tmp_path / name).glob("*.safetensors") for name in ("command", "python"))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("format", ["safetensors", "peft"])
def test_quantising_for_other_tools_is_refused(format, tmp_path, capsys):
    assert convert(WITH_TOKENIZER, tmp_path, "--format", format, "--quantize", "int8") == 2
    assert "--quantize" in capsys.readouterr().err
