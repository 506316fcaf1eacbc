"""Lists what pyproject.toml requires for some extras and groups, or what this interpreter lacks of that.

`scripts/environment` runs it in interpreters that have nothing installed, so it uses the standard library alone.
"""

import os
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

# An extra is there if its plug-in is. CUDA's own libraries and compilers may as well come from the system.
PLUGINS = {"cuda12": "jax-cuda12-plugin", "cuda13": "jax-cuda13-plugin", "tpu": "libtpu"}


def requirements(needs: list[str]) -> list[str]:
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))
    optional = project["project"]["optional-dependencies"] | project["dependency-groups"]
    if unknown := set(needs) - optional.keys():
        sys.exit(f"pyproject.toml has no extra or group {', '.join(sorted(unknown))}")
    pin = [f"{name}=={version}" for name in ("jax", "jaxlib") if (version := os.environ.get("DSV2_JAX"))]
    return [*project["project"]["dependencies"], *pin, *(line for need in needs for line in optional[need])]


def is_met(requirement: str) -> bool:
    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    try:
        installed = release(metadata.version(re.split(r"[^\w.-]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    return all(
        {">=": installed >= release(bound), "==": installed == release(bound), "<": installed < release(bound)}[sign]
        for sign, bound in re.findall(r"(>=|==|<)([\d.]+)", requirement)
    )


if __name__ == "__main__":
    action, *needs = sys.argv[1:]
    if action == "list":
        print(*requirements(needs), sep="\n")
    else:
        wanted = requirements([need for need in needs if need not in PLUGINS])
        wanted += [PLUGINS[need] for need in needs if need in PLUGINS]
        print(*(requirement for requirement in wanted if not is_met(requirement)), end="")
