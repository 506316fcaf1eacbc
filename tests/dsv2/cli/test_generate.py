import inspect
import io
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from dsv2 import LLM
from dsv2.checkpoint import Checkpoint
from dsv2.cli.generate import generate
from dsv2.cli.session import Session
from dsv2.cli.startup import start
from dsv2.cli.terminal import show
from dsv2.llm import Settings
from dsv2.text import Tokenizer
from tests.checkpoints import CHECKPOINTS, WITH_TOKENIZER
from tests.dsv2.server.tiny import tiny_llm
from tests.models import logits_of

DSV2 = [sys.executable, "-m", "dsv2"]
TINY = ["--model", str(WITH_TOKENIZER), "--dtype", "float32"]


def test_help_needs_no_jax():
    code = "import sys, atexit, dsv2.cli; atexit.register(lambda: print('jax' in sys.modules)); dsv2.cli.main()"
    out = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, check=True).stdout
    assert "perplexity" in out and out.endswith("False\n")


def test_text_goes_to_standard_output_and_the_report_to_standard_error(command):
    streamed, whole = (command("generate", "Hello", "-n", 9, "--seed", 3, *more) for more in ([], ["--json"]))
    done = json.loads(whole.out)
    assert (streamed.status, streamed.out, len(done["logprobs"])) == (0, done["text"] + "\n", 9)
    assert "prefill: " in streamed.err and "decode: 8 tokens" in streamed.err and "mla_decode" in streamed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "empty"),
        (["Hi", "--temperature", "-1"], "temperature must be"),
        (["Hi", "--top-p", "2"], "top_p must be"),
        (["\x01" * 2000], "more than the context"),
        (["Hi", "--input", "x"], "not both"),
        (["Hi", "--output", "x"], "--output needs --input"),
        (["--input", "no-such-file"], "no-such-file"),
        (["Hi", "--hosts", "localhost:1,2,2"], "--hosts must be"),
        (["Hi", "--route", "fastest"], "route must be"),
        (["Hi", "--kernels", "no-such-kernel"], "no-such-kernel"),
        (["Hi", "--quantize", "int3"], "quantize must be"),
        (["Hi", "--cache-dtype", "int8"], "cache_dtype must be"),
        (["Hi", "--min-p", "2"], "min_p must be"),
        (["Hi", "--logit-bias", "{7: 1}"], "--logit-bias takes JSON"),
        (["Hi", "--top-logprobs", "2"], "need --json"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_is_short_and_comes_before_the_weights(command, monkeypatch, arguments, message):
    monkeypatch.setattr("dsv2.cli.session.LLM", LLM)
    monkeypatch.setattr(Checkpoint, "load", lambda *_, **__: pytest.fail("the weights were loaded"))
    run = command("generate", *arguments)
    assert (run.status, run.out) == (2, "")
    assert message in run.err and run.err.count("\n") == 1


@pytest.mark.parametrize("arguments", [["chat"], ["serve", "--port", 0], ["perplexity", __file__]], ids=lambda a: a[0])
def test_the_other_commands_pass_the_cache_dtype_on(command, monkeypatch, arguments):
    monkeypatch.setattr("dsv2.cli.session.LLM", LLM)
    run = command(*arguments, "--cache-dtype", "int8")
    assert run.status == 2 and "cache_dtype must be" in run.err


def test_a_command_keeps_block_fp8_weights_as_they_are():
    def weight(llm):
        return llm.model.layers[0].self_attn.o_proj.weight[...]

    source = CHECKPOINTS / "v3-fp8"
    kept, expanded = (Session({"model": source, "quantize": quantize}).load() for quantize in (None, "none"))
    assert weight(kept).format.codes == "fp8"
    assert isinstance(weight(expanded), jax.Array) and isinstance(weight(LLM(source)), jax.Array)


def test_chat_refuses_what_plain_text_cannot_show(command):
    run = command("chat", "--top-logprobs", 2)
    assert run.status == 2 and "needs --json" in run.err


@pytest.mark.parametrize(
    ("key", "flags", "message"),
    [("", [], "DSV2_API_KEY is empty"), ("key", ["--hosts", "localhost:1,2,2"], "--hosts needs --mesh")],
)
def test_serve_refuses_before_it_listens(command, monkeypatch, key, flags, message):
    monkeypatch.setenv("DSV2_API_KEY", key)
    monkeypatch.setattr("dsv2.server.listener.bind", lambda *_: pytest.fail("it would have listened"))
    run = command("serve", *flags)
    assert run.status == 2 and message in run.err


def test_a_prompt_of_one_token_can_be_scored(command, monkeypatch):
    monkeypatch.setattr(Tokenizer, "encode", lambda *_: [7])
    run = command("generate", "a", "-n", 0, "--prompt-logprobs", "--json")
    assert (run.status, json.loads(run.out)["prompt_logprobs"]) == (0, [])


@pytest.mark.parametrize(
    ("flags", "made_for_chat", "way"),
    [
        ([], False, "raw text"),
        ([], True, "chat"),
        (["--raw"], True, "raw text"),
        (["--system", "Be brief."], False, "chat"),
    ],
)
def test_the_command_says_which_way_it_took_the_prompt(command, monkeypatch, flags, made_for_chat, way):
    monkeypatch.setattr("dsv2.cli.session.made_for_chat", lambda *_: made_for_chat)
    run = command("generate", "Hi", "-n", 1, "--json", *flags)
    assert way in run.err.splitlines()[0].partition(". ")[0]
    assert (json.loads(run.out)["prompt_tokens"] == len(tiny_llm().encode("Hi"))) == (way == "raw text")


def test_every_setting_is_a_flag(command, tmp_path):
    schema = {"type": "string", "enum": ["yes", "no"]}
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    settings = {"n": 2, "seed": 5, "temperature": 1.0, "min_p": 0.01, "min_tokens": 1, "top_logprobs": 2}
    settings |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"9": 3}}
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", json.dumps(value))]
    run = command(
        "generate", "Hi", "--json", "--prompt-logprobs", "--response-format", tmp_path / "schema.json", *flags
    )
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    want = tiny_llm().generate("Hi", response_format=form, **settings)
    got = [json.loads(line) for line in run.out.splitlines()]
    assert [each["token_ids"] for each in got] == [done.token_ids for done in want]
    assert json.loads(got[0]["text"]) in schema["enum"]
    assert (len(got[0]["top_logprobs"][0]), len(got[0]["prompt_logprobs"])) == (2, got[0]["prompt_tokens"] - 1)
    assert Settings.__annotations__.keys() - inspect.signature(generate).parameters.keys() == {
        "stop_tokens",
        "add_generation_prompt",
    }


def test_a_terminal_never_gets_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    show("[bold]a[/]\x1b[2J\x9b\r\n\té")
    assert capsys.readouterr().out == "[bold]a[/]\\x1b[2J\\x9b\\x0d\n\té\n"


@pytest.mark.parametrize("name", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_the_allocators_limit_is_raised_unless_the_user_set_it(monkeypatch, name):
    monkeypatch.setattr("dsv2_platforms.cuda_driver.measure", lambda ordinal: {})
    monkeypatch.setattr(os, "environ", {name: "0.5"} if name else {})
    start()
    [limit] = os.environ.values()
    assert limit == "0.5" if name else float(limit) > 0.9


@pytest.mark.parametrize(("cards", "share"), [([], 0.92), ([80], 0.92), ([16], 0.875), ([80, 10], 0.8), ([4], 0.75)])
def test_the_allocator_leaves_a_small_card_room_for_probes(monkeypatch, cards, share):
    measured = {
        ordinal: {"memory": gibibytes * 2**30, "shares_host_memory": False} for ordinal, gibibytes in enumerate(cards)
    }
    monkeypatch.setattr("dsv2_platforms.cuda_driver.measure", lambda ordinal: measured.get(ordinal, {}))
    monkeypatch.setattr(os, "environ", {})
    start()
    assert float(os.environ["XLA_CLIENT_MEM_FRACTION"]) == share


@pytest.mark.parametrize(("available", "share"), [(120, 0.75), (70, 0.5), (4, 0.016)])
def test_a_gpu_that_shares_the_hosts_memory_leaves_the_host_its_part(monkeypatch, available, share):
    measured = {0: {"memory": 128 * 2**30, "shares_host_memory": True}}
    monkeypatch.setattr("dsv2_platforms.cuda_driver.measure", lambda ordinal: measured.get(ordinal, {}))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=available * 2**30))
    monkeypatch.setattr(os, "environ", {})
    start()
    assert float(os.environ["XLA_CLIENT_MEM_FRACTION"]) == share


def test_chat_keeps_its_history_until_it_is_reset(command, monkeypatch):
    long = "x" * 2000
    monkeypatch.setattr(sys, "stdin", io.StringIO(f'Hi\n\n{long}\n"""\ntwo\nlines\n"""\n/reset\nHi\n/exit\nunread\n'))
    run = command("chat", "--json", "-n", 4, "-t", 0)
    first, second, after_reset = map(json.loads, run.out.splitlines())
    assert run.status == 0 and "more than the context" in run.err
    assert first["prompt_tokens"] == after_reset["prompt_tokens"] < second["prompt_tokens"] < 100
    assert first["token_ids"] == after_reset["token_ids"]


def test_perplexity_is_that_of_the_models_own_logits(command, tmp_path):
    text = "".join(f"Line {i} of a short text.\n" for i in range(25))
    (tmp_path / "text").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    figures = json.loads(command("perplexity", tmp_path / "text", "--window", 200, "--json").out)

    model, losses = tiny_llm().model, []
    tokens = Tokenizer.from_assets(model.assets).encode(text)
    for first in range(0, len(tokens) - 1, 200):
        window = tokens[first : first + 201]
        logprobs = np.asarray(jax.nn.log_softmax(logits_of(model, np.pad([window], ((0, 0), (0, 384 - len(window)))))))
        losses += [-logprobs[0, i, token] for i, token in enumerate(window[1:])]
    assert figures["tokens"] == len(losses) > 200 and len(losses) % 200
    assert figures["perplexity"] == pytest.approx(np.exp(np.mean(losses, dtype=np.float64)), rel=1e-4)


@pytest.mark.slow
def test_the_inference_script_gives_the_engines_text(command):
    script, arguments = Path(__file__).parents[3] / "scripts" / "infer.py", ["Hello", "--max-tokens", "12"]
    out = subprocess.run([sys.executable, script, *arguments, *TINY], capture_output=True, check=True).stdout
    assert out.decode() == command("generate", *arguments, "-t", 0).out


@pytest.mark.slow
def test_two_processes_generate_the_text_of_one(command, tmp_path):
    rows = [{"prompt": "One", "temperature": 0}, {"prompt": "Two, " * 30, "seed": 4}, {"prompt": "Unseeded"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = ["generate", "--input", str(tmp_path / "in.jsonl"), "-n", "12", "-t", "1"]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    hosts = [
        subprocess.Popen(
            [*DSV2, *arguments, *TINY, "--mesh", "tensor=2", "--hosts", f"{address},2,{index}"],
            stdout=subprocess.PIPE,
            env=environment,
        )
        for index in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=600)[0].decode() for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]

    def tokens(out):
        return [json.loads(line)["token_ids"] for line in out.split("\n") if line]

    assert tokens(outputs[0]) == tokens(outputs[1])  # Even the unseeded row: the hosts share a seed.
    assert tokens(outputs[0])[:2] == tokens(command(*arguments).out)[:2]
