"""The hub's own client against a stand-in on loopback. The client reads its address at import, hence the child."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dsv2.presets import PRESETS
from tests.checkpoints import ADAPTERS, CHECKPOINTS

FILES = {path.name: path.read_bytes() for path in (CHECKPOINTS / "v3-fp8").iterdir()}
COMMIT = "c" * 40
NVFP4 = b'{"quantization": {"quant_algo": "NVFP4"}}'
SECOND = "model-00002-of-00002.safetensors"
FAILING = ["then-503", "then-429", "then-401", "then-403"]  # Mirrors that answer so once the model is downloaded.
REPOSITORIES = {
    **dict.fromkeys(FAILING, FILES),
    "nvfp4": FILES | {"config.json": json.dumps(PRESETS["v3"].to_dict()).encode(), "hf_quant_config.json": NVFP4},
    "whole": FILES,
    "mirror": FILES,
    "lora": {path.name: path.read_bytes() for path in (ADAPTERS / "per-expert").iterdir()},
    "partial": {name: data for name, data in FILES.items() if name != SECOND},
    "huge": FILES
    | {"config.json": json.dumps(PRESETS["v3"].with_layers(1).to_dict() | {"vocab_size": 2**30}).encode()},
}
CHILD = """
import json, sys, huggingface_hub, dsv2

def outcome(name):
    try:
        if name == "lora":
            return dsv2.load("test/whole", adapter="test/lora").layers[0].self_attn.o_proj.scale
        return dsv2.load(f"test/{name}").config.model_type
    except dsv2.Error as error:
        return str(error)

online = {name: outcome(name) for name in sys.argv[1:]}
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(json.dumps(online | {f"offline {name}": outcome(name) for name in ("whole", "lora", "unseen")}))
"""


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    downloads = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, file = self.path.removeprefix("/test/").split("/")[0], self.path.split("/")[-1]
            if repository == "mirror" and (repository, SECOND) in downloads:
                return  # The network has gone.
            if repository.startswith("then-") and (repository, SECOND) in downloads:
                repository = repository.removeprefix("then-")
            data = REPOSITORIES.get(repository, {}).get(file)
            self.send_response(int(repository) if repository.isdecimal() else 404 if data is None else 200)
            # A mirror's bare 404 does not let the client remember that a file is absent.
            if data or repository in REPOSITORIES.keys() - {"mirror", *FAILING}:
                self.send_header("X-Repo-Commit", COMMIT)
                self.send_header(
                    *("ETag", hashlib.sha1(data).hexdigest()) if data else ("X-Error-Code", "EntryNotFound")
                )
            self.send_header("Content-Length", str(len(data or b"")))
            self.end_headers()
            if self.command == "GET" and data:
                downloads.append((repository, file))
                self.wfile.write(data)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path_factory.mktemp("hub")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        names = [*REPOSITORIES, "whole@v1", f"mirror@{COMMIT}", "401", "403", "404"]
        names += [f"{name}@main" for name in FAILING]
        child = subprocess.run([sys.executable, "-c", CHILD, *names], env=environment, capture_output=True, timeout=300)
        server.shutdown()
    assert child.returncode == 0, child.stderr.decode()
    return json.loads(child.stdout), downloads


def test_a_hub_id_is_downloaded_once_and_then_works_offline(visit):
    outcomes, downloads = visit
    assert outcomes["whole"] == outcomes["whole@v1"] == outcomes["offline whole"] == "deepseek_v3"
    assert sorted(file for repository, file in downloads if repository == "whole") == sorted(
        FILES.keys() - {"expected.npz"}
    )
    assert "HF_HUB_OFFLINE" in outcomes["offline unseen"]


def test_an_adapter_may_be_a_hub_id(visit):
    assert visit[0]["lora"] == visit[0]["offline lora"] == 1.5


def test_a_downloaded_model_loads_when_the_network_has_gone(visit):
    assert visit[0]["mirror"] == visit[0][f"mirror@{COMMIT}"] == "deepseek_v3"


@pytest.mark.parametrize("name", FAILING)
def test_a_downloaded_model_loads_whatever_the_hub_answers(visit, name):
    assert visit[0][name] == visit[0][f"{name}@main"] == "deepseek_v3"


@pytest.mark.parametrize(("status", "advice"), [("401", "private"), ("403", "forbidden"), ("404", "not found")])
def test_the_hubs_refusal_is_told_as_it_is(visit, status, advice):
    message = visit[0][status]
    assert f"answered {status}" in message
    assert advice in message
    assert "connection" not in message.lower()


@pytest.mark.parametrize(("name", "reason"), [("partial", SECOND), ("huge", "does not fit"), ("nvfp4", "NVFP4")])
def test_no_shard_is_downloaded_for_a_model_that_cannot_load(visit, name, reason):
    outcomes, downloads = visit
    assert reason in outcomes[name]
    assert [file for repository, file in downloads if repository == name and file.endswith(".safetensors")] == []
