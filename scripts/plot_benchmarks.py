"""Draws the reports of scripts/compare.py as each case's share of its floor, beside the peer's.

python scripts/plot_benchmarks.py model.json kernels.json --output docs/benchmarks.png
"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    arguments = parser.parse_args()
    reports = [json.loads(path.read_text(encoding="utf-8")) for path in arguments.reports]
    figures = [figure for report in reports for figure in report["figures"]]

    _, axes = plt.subplots(figsize=(9, 1.2 + 0.26 * len(figures)), layout="constrained")
    for bound, colour in (("bandwidth", "tab:green"), ("matmul", "tab:blue")):
        rows = {row: 100 * figure["share_of_floor"] for row, figure in enumerate(figures) if figure["bound"] == bound}
        axes.bar_label(axes.barh(list(rows), list(rows.values()), color=colour, label=f"{bound}-bound"), fmt=" %.0f")
    peers = {row: 100 * f["floor_seconds"] / f["peer_seconds"] for row, f in enumerate(figures) if "peer_seconds" in f}
    axes.scatter(list(peers.values()), list(peers), marker="|", s=170, linewidths=3, c="tab:orange", label="PyTorch")
    axes.set_yticks(range(len(figures)), [figure["name"] for figure in figures])
    axes.set(title=reports[0]["device"], xlabel="% of the floor's speed", ylim=(len(figures) - 0.4, -0.6), xmargin=0.08)
    axes.figure.legend(loc="outside lower center", ncols=3)
    plt.savefig(arguments.output, dpi=110)


if __name__ == "__main__":
    main()
