"""Times dsv2 and its PyTorch peers on the same GPU, one after the other, and prints one JSON report.

    python scripts/compare.py kernels > kernels.json
    python scripts/compare.py model > model.json
    python scripts/compare.py backward                # Attention's backward pass, beside cuDNN's.
    python scripts/compare.py lora                    # A training step, beside PEFT's.
    DSV2_AS_SM=8.9 python scripts/compare.py flash    # The kernels for other cards, beside FlashAttention-2.

It needs torch, transformers and peft beside dsv2. Each side has the card to itself, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
from importlib import import_module
from typing import Any

BENCHMARKS = {
    "kernels": ["kernels"],
    "flash": ["kernels", "mla_prefill", "experts"],
    "backward": ["kernels", "mla_prefill_backward", "experts_backward"],
    "model": ["model"],
    "lora": ["lora"],
}


def peer_seconds(suite: str) -> dict[str, float]:
    if suite in ("model", "lora"):
        return import_module("peers.model" if suite == "model" else "peers.training").figures()
    from peers import attention

    if suite == "backward":
        return attention.backward()
    return attention.dense(flash=True) if suite == "flash" else attention.dense() | attention.masked()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=BENCHMARKS)
    suite = parser.parse_args().suite
    command = [sys.executable, "-m", "dsv2", "bench", *BENCHMARKS[suite], "--json"]
    ours = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    report: dict[str, Any] = json.loads(ours.stdout)
    peers = peer_seconds(suite)
    for figure in report["figures"]:
        if peer := peers.get(figure["name"]):
            figure |= {"peer_seconds": peer, "speedup": peer / figure["seconds"]}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
