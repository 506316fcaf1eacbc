"""The Flax model. It calls operations, and never asks what hardware it is on."""

from dsv2.model.cache import PAGE_SIZE, Cache, Pages, page_bytes
from dsv2.model.edits import Edit
from dsv2.model.exporting import export_step
from dsv2.model.planning import plan_prefill
from dsv2.model.step import DECODE, Plan, PrefillPlan, Step
from dsv2.model.transformer import Model, abstract_model, forward, head, new_pages

__all__ = [
    "DECODE",
    "PAGE_SIZE",
    "Cache",
    "Edit",
    "Model",
    "Pages",
    "Plan",
    "PrefillPlan",
    "Step",
    "abstract_model",
    "export_step",
    "forward",
    "head",
    "new_pages",
    "page_bytes",
    "plan_prefill",
]
