"""Times dsv2 and its PyTorch peers on the same GPU, one after the other, and prints one JSON report.

    python scripts/compare.py kernels > kernels.json
    python scripts/compare.py model > model.json
    DSV2_AS_SM=8.9 python scripts/compare.py flash    # The kernels for other cards, beside FlashAttention-2.

It needs torch and transformers beside dsv2. Each side has the card to itself, in a process of its own.
"""

import argparse
import json
import subprocess
import sys
from typing import Any


def peer_seconds(suite: str) -> dict[str, float]:
    from peers import attention, model

    if suite == "model":
        return model.figures()
    return attention.dense(flash=True) if suite == "flash" else attention.dense() | attention.masked()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=["kernels", "flash", "model"])
    suite = parser.parse_args().suite
    cases = ["kernels", "mla_prefill", "experts"] if suite == "flash" else [suite]
    ours = subprocess.run([sys.executable, "-m", "dsv2", "bench", *cases, "--json"], stdout=subprocess.PIPE, check=True)
    report: dict[str, Any] = json.loads(ours.stdout)
    peers = peer_seconds(suite)
    for figure in report["figures"]:
        if peer := peers.get(figure["name"]):
            figure |= {"peer_seconds": peer, "speedup": peer / figure["seconds"]}
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
