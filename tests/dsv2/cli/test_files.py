"""`dsv2 generate --input --output`."""

import json
import shutil
import subprocess
import sys
import time

import pytest

import dsv2
from tests.checkpoints import ADAPTERS, CHECKPOINTS, WITH_TOKENIZER

PROMPTS = ["First, a longer one than the others are.", "Café 😀", "{not JSON}", "4"]


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def tokens(path):
    return [result.get("token_ids") for result in results(path)]


@pytest.fixture
def generate(command, tmp_path):
    def run(content, *more, name="in.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return command("generate", "-i", tmp_path / name, "-o", tmp_path / "out", "-n", 5, "-t", 0, *more)

    return run


PLAIN = "\n".join(PROMPTS)
JSON_LINES = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        (PLAIN + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", " \n\n \t\n").encode("utf-16"),
        JSON_LINES,
        ("\n" + JSON_LINES).replace("\n", "\r\n").encode("utf-16"),
        JSON_LINES.replace('{"prompt"', '{"source": [1], "seed": null, "prompt"'),
        json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
        "id,prompt\n" + "".join(f'1,"{prompt}"\n' for prompt in PROMPTS),
    ],
    ids=["plain", "bom-crlf", "utf16-empty-rows", "json", "json-utf16", "extra-keys", "array", "table"],
)
def test_every_form_of_a_file_gives_each_prompts_own_result_in_order(command, generate, tmp_path, content):
    assert generate(content).status == 0
    alone = [json.loads(command("generate", p, "-n", 5, "-t", 0, "--json").out)["token_ids"] for p in PROMPTS]
    assert [(row["prompt"], row["token_ids"]) for row in results(tmp_path / "out")] == [
        *zip(PROMPTS, alone, strict=True)
    ]


def test_rows_have_their_own_settings_and_keep_their_order(generate, tmp_path):
    message = {"role": "user", "content": "Hi"}
    rows = [
        {"prompt": "Hi", "max_tokens": 30, "id": "a", "stop_tokens": []},
        {"messages": [message], "stop_tokens": []},
        {"prompt": [7], "max_tokens": 1},
    ]
    generate("\n".join(map(json.dumps, rows)), "--chat")
    first, second, third = results(tmp_path / "out")
    assert (first["id"], len(first["token_ids"]), len(third["token_ids"])) == ("a", 30, 1)
    assert first["token_ids"][:5] == second["token_ids"]  # --chat made a message of the prompt.


def test_a_bad_row_is_reported_with_its_line_and_stops_nothing(generate, tmp_path):
    lines = ['{"prompt": ', '{"prompt": "Hi"}', "", "[1]", '{"prompt": "Hi", "top_p": 7}', '{"prompt": "\\ud800"}']
    run = generate("\n".join([*lines, '{"prompt": "Hi"}', "{}"]))
    rows = results(tmp_path / "out")
    assert run.status == 1
    assert [row["line"] for row in rows if "text" in row] == [2, 7]
    assert [row["line"] for row in rows if f"line {row['line']}: {row.get('error')}" in run.err] == [1, 4, 5, 6, 8]


@pytest.mark.parametrize(
    ("content", "message"),
    [(" \n", "no prompts"), ('{"text": "Hi"}', "No row")],
)
def test_a_file_with_nothing_to_run_is_refused(generate, content, message):
    run = generate(content)
    assert run.status == 2 and message in run.err


def test_results_are_replaced_only_when_asked(command, generate, tmp_path):
    out = tmp_path / "out"
    out.write_text("precious")
    for more, message in (([], "--resume"), (["--resume"], "not a result"), (["--overwrite", "-n", 0], "max_tokens")):
        run = generate(PLAIN, *more)
        assert (run.status, out.read_text()) == (2, "precious") and message in run.err
    assert "is the input" in command("generate", "-i", out, "-o", out, "--overwrite").err
    assert generate(PLAIN, "--overwrite").status == 0 and len(results(out)) == 4


def test_resuming_from_any_cut_loses_and_doubles_nothing(generate, tmp_path):
    out, content = tmp_path / "out", JSON_LINES + "bad\n" + JSON_LINES
    generate(content)
    whole, want = out.read_bytes(), tokens(out)
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in (0, 3, ends[0] - 1, ends[0], whole.index("😀".encode()) + 1, ends[3], ends[4] + 40, ends[-1]):
        out.write_bytes(whole[:cut])
        generate(content, "--resume")
        assert tokens(out) == want


def test_resuming_with_another_input_is_refused(generate, tmp_path):
    generate(PLAIN)
    before, run = (tmp_path / "out").read_bytes(), generate("A new first row\n" + PLAIN, "--resume")
    assert run.status == 2 and "line 1: this result is not for row 1" in run.err
    assert (tmp_path / "out").read_bytes() == before


def test_resuming_counts_earlier_refusals_and_loses_no_row_when_they_are_deleted(generate, tmp_path):
    out, lines = tmp_path / "out", JSON_LINES.splitlines(keepends=True)
    with_bad = "".join([lines[0], "bad\n", *lines[1:]])
    generate(with_bad)
    first_two = b"".join(out.read_bytes().splitlines(keepends=True)[:2])
    for content, status in ((with_bad, 1), (JSON_LINES, 0)):
        out.write_bytes(first_two)
        assert generate(content, "--resume").status == status
        assert [row["prompt"] for row in results(out) if "text" in row] == PROMPTS


def test_overwrite_drops_the_old_results_before_the_weights_load(generate, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    generate(PLAIN)
    monkeypatch.setattr("dsv2.cli.session.Session.load", interrupt)
    assert generate(PLAIN, "--overwrite", "-n", 2).status == 130
    assert results(tmp_path / "out") == []


def test_a_model_is_known_by_its_files_and_not_by_their_place(generate, tmp_path, monkeypatch):
    generate(PLAIN)
    assert "max_tokens 5, not 6" in generate(PLAIN, "--resume", "-n", 6).err
    moved = shutil.copytree(WITH_TOKENIZER, tmp_path / "moved")
    monkeypatch.setattr("dsv2.cli.session.open_checkpoint", lambda _: dsv2.checkpoint.open_checkpoint(moved))
    assert generate(PLAIN, "--resume").status == 0
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[len(weights) // 2] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    run = generate(PLAIN, "--resume")
    assert run.status == 2 and "made with model 'sha256:" in run.err


def test_results_resume_only_with_the_same_cache_dtype(generate, tmp_path):
    assert generate(PLAIN).status == 0 and "cache_dtype" not in results(tmp_path / "out")[0]["settings"]
    assert "made with cache_dtype 'unset', not 'fp8'" in generate(PLAIN, "--resume", "--cache-dtype", "fp8").err


def test_an_adapter_is_known_by_its_files(generate, tmp_path):
    assert generate(PLAIN, "--adapter", ADAPTERS / "patterns").status == 0
    moved = shutil.copytree(ADAPTERS / "patterns", tmp_path / "moved")
    assert generate(PLAIN, "--resume", "--adapter", moved).status == 0
    assert "made with adapter 'sha256:" in generate(PLAIN, "--resume").err
    shutil.copy(ADAPTERS / "llama" / "adapter_model.safetensors", moved)
    assert "made with adapter 'sha256:" in generate(PLAIN, "--resume", "--adapter", moved).err


def test_a_saved_model_is_known_by_its_config_too(generate, tmp_path, monkeypatch):
    saved = shutil.copytree(CHECKPOINTS.parent / "format-1", tmp_path / "saved")
    monkeypatch.setattr("dsv2.cli.session.open_checkpoint", lambda _: dsv2.checkpoint.open_checkpoint(saved))
    assert generate(PLAIN).status == 0
    config = saved / "dsv2-save-1" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.1}))
    assert "made with model 'sha256:" in generate(PLAIN, "--resume").err


def test_a_row_with_several_answers_is_one_line(generate, tmp_path):
    run = generate("prompt,n,temperature,seed,top_logprob\nHi,3,1,4,2", name="in.csv")
    [row] = results(tmp_path / "out")
    assert len({tuple(each["token_ids"]) for each in row["choices"]}) == 3 and row["text"] == row["choices"][0]["text"]
    assert run.err.count("'top_logprob' (did you mean top_logprobs?)") == 1


@pytest.mark.published
@pytest.mark.parametrize(("language", "too_long"), [("python", 0), ("rs", 1)])  # For the tiny model's context.
def test_deepseek_coders_own_files(generate, tmp_path, published, language, too_long):
    content = (published / "prompts" / f"deepseek-coder--humaneval-{language}.first5.jsonl").read_bytes()
    run = generate(content)
    assert run.status == too_long and "'task_id'" in run.err and "did you mean" not in run.err
    errors = [row["error"] for row in results(tmp_path / "out") if "error" in row]
    assert errors == ["The prompt has 1,071 tokens, more than the context of 1,024."] * too_long
    assert [row["prompt"] for row in results(tmp_path / "out")] == [
        json.loads(line)["prompt"] for line in content.splitlines()
    ]


@pytest.mark.slow
def test_a_killed_run_goes_on(generate, tmp_path):
    content, out = "".join(f"Prompt number {i}, é\n" for i in range(600)), tmp_path / "out"
    (tmp_path / "in.txt").write_text(content, encoding="utf-8")
    arguments = ["generate", "-i", tmp_path / "in.txt", "-o", out, "-n", "5", "-t", "0", "--dtype", "float32"]
    with subprocess.Popen([sys.executable, "-m", "dsv2", *arguments, "--model", WITH_TOKENIZER]) as run:
        while run.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.005)
        run.kill()
    assert 0 < out.read_bytes().count(b"\n") < 600
    assert generate(content, "--resume").status == 0
    assert [row["prompt"] for row in results(out)] == content.splitlines()


def test_a_row_too_long_for_the_memory_stops_nothing(generate, tmp_path):
    run = generate("\n".join(json.dumps({"prompt": [5] * length}) for length in (3, 600, 3)))  # The cache holds 512.
    assert run.status == 1 and "line 2: A prompt has 600 tokens" in run.err
    assert ["error" in row for row in results(tmp_path / "out")] == [False, True, False]


@pytest.mark.parametrize(("stop_tokens", "notices"), [([], 1), (None, 0), (["\nclass"], 0)])
def test_rows_that_would_run_past_the_end_of_text_get_one_notice(generate, stop_tokens, notices):
    run = generate("\n".join([json.dumps({"prompt": "Hi", "stop_tokens": stop_tokens})] * 2))
    assert run.status == 0 and run.err.count("2 rows have an empty stop_tokens") == notices
