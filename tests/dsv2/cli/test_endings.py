"""However the command ends, it says why in one line and gives the status that the manual lists."""

import json
import subprocess
import sys

import pytest

import dsv2
from dsv2.cli import main
from tests.checkpoints import CHECKPOINTS, WITH_TOKENIZER

VERSION = [sys.executable, "-m", "dsv2", "--version"]


def ending(command, **options):
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False, **options)
    return done.returncode, done.stderr


def test_version():
    assert subprocess.check_output(VERSION, text=True) == f"dsv2 {dsv2.__version__}\n"


@pytest.mark.parametrize(
    ("tail", "status", "message"),
    [
        ("--version >/dev/full", 2, "error: Cannot write to standard output: No space left on device.\n"),
        ("--help >/dev/full", 2, "error: Cannot write the output: No space left on device.\n"),
        ("--version >&-", 2, "error: Cannot write to standard output: it is closed.\n"),
        ("generate <&-", 2, "error: The prompt is empty.\n"),
        ("generate '' 2>/dev/full", 2, ""),
    ],
)
def test_a_full_or_closed_stream(tail, status, message):
    assert ending(["sh", "-c", f'"$0" -m dsv2 {tail}', sys.executable]) == (status, message)


def test_a_reader_that_left():
    with subprocess.Popen(["true"], stdin=subprocess.PIPE) as reader:
        reader.wait()
        assert ending(VERSION, stdout=reader.stdin) == (141, "Stopped: standard output was closed.\n")


@pytest.mark.parametrize("module", ["typer", "jax"])
def test_ctrl_c_in_an_import_that_would_hide_it(module):
    code = f"""
import signal, sys
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("initialization failed")  # As an extension module does.
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
from dsv2.cli import main
main(["generate", "Hi"])
"""
    assert ending([sys.executable, "-c", code]) == (130, "Interrupted.\n")


@pytest.mark.slow
def test_a_full_disk_in_convert(tmp_path):
    script = 'ulimit -f 40; "$0" -m dsv2 convert "$1" "$2"'
    status, said = ending(["sh", "-c", script, sys.executable, WITH_TOKENIZER, tmp_path / "saved"])
    _, error = said.splitlines()
    assert status == 2 and error.startswith("error: Cannot save to") and "File too large" in error


def test_doctor_takes_a_presets_name(capsys, monkeypatch):
    from dsv2.presets import PRESETS
    from dsv2.report import KernelReport

    asked = []
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("dsv2.report.model_calls", lambda model, cache_dtype: asked.append(model.config) or [])
    monkeypatch.setattr(KernelReport, "to_dict", lambda _: {})
    for name, status in (("v2-lite", 0), ("v2-light", 2)):
        with pytest.raises(SystemExit) as exit:
            main(["doctor", "--model", name, "--json"])
        assert exit.value.code == status
    out, err = capsys.readouterr()
    assert asked == [PRESETS["v2-lite"]] and json.loads(out)["devices"] and "The presets are v2-lite" in err


def test_doctor_knows_the_formats_of_the_weights_and_the_cache(capsys, monkeypatch):
    from dsv2.report import KernelReport

    calls = []
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("dsv2.memory.host_free_bytes", lambda: 12 * 10**9)
    monkeypatch.setattr("dsv2.report.report_on", lambda asked, device: calls.append(asked) or KernelReport(device, ()))

    def doctor(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["doctor", "--model", *map(str, arguments)])
        assert exit.value.code == 0
        return capsys.readouterr().out

    said = doctor("v2-lite", "--quantize", "int4", "--cache-dtype", "fp8")
    assert "weights take 9.7 GB, and the cache 17,712 bytes a token. 12.0 GB are free: room for" in said
    assert int(said.split("room for ")[1].split()[0].replace(",", "")) == pytest.approx(2.3e9 / 17_712, rel=0.03)
    assert json.loads(doctor(CHECKPOINTS / "v3-fp8", "--cache-dtype", "fp8", "--json"))["memory"]["free"] == 12e9
    operations = {operation.name: signature for operation, signature in calls[-1]}
    assert operations["mla_decode"].cache_dtype == "fp8" and operations["experts"].formats[0].codes == "fp8"
