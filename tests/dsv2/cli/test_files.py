"""`dsv2 generate --input --output`."""

import json
import subprocess
import sys
import time
from contextlib import closing

import pytest

from dsv2.cli.rows import Results, Rows
from tests.checkpoints import WITH_TOKENIZER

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
    ],
    ids=["plain", "bom-crlf", "utf16-empty-rows", "json", "json-utf16", "extra-keys"],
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
    [(" \n", "no prompts"), ('[\n{"prompt": "Hi"}\n]', "one JSON document"), ('{"text": "Hi"}', "No row")],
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


def test_two_runs_cannot_write_one_file(generate, tmp_path):
    (tmp_path / "other").write_text("Hi")
    with closing(Results(tmp_path / "out", Rows(tmp_path / "other"), resume=True, overwrite=False)):
        assert "Another run is writing" in generate(PLAIN, "--resume").err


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
    assert run.status == 1 and "line 2: The prompt has 600 tokens" in run.err
    assert ["error" in row for row in results(tmp_path / "out")] == [False, True, False]
