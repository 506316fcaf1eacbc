"""How a router turns its logits into experts and their weights."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RouterRule:
    """The `top_k` best experts among those of the `top_groups` best of `groups` equal groups.

    With "softmax" a group scores its best expert; with "sigmoid", the sum of its best two. A bias counts for the
    choice alone. The chosen scores are divided by their sum if `renormalise`, then multiplied by `scale`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1
    renormalise: bool = False
    scale: float = 1.0

    @property
    def limits_groups(self) -> bool:
        return self.top_groups < self.groups
