"""Which layers have experts, and the rule by which their router chooses."""

from typing import Any

from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2_kernels import RouterRule

_METHODS = {"softmax": ("greedy", "group_limited_greedy"), "sigmoid": ("noaux_tc",)}


def read_moe_layers(config: Fields, layers: int) -> tuple[bool, ...]:
    if not config.integer("n_routed_experts", 0, least=0):
        return (False,) * layers
    if "mlp_layer_types" in config:
        return config.per_layer("mlp_layer_types", layers, {"dense": False, "sparse": True})
    usual = {"deepseek_v2": 0, "glm4_moe_lite": 1}.get(config.get("model_type"), 3)
    first, period = config.integer("first_k_dense_replace", usual, least=0), config.integer("moe_layer_freq", 1)
    return tuple(layer >= first and layer % period == 0 for layer in range(layers))


def read_router(config: Fields) -> RouterRule:
    if not config.integer("n_routed_experts", 0, least=0):
        return RouterRule(top_k=1, scoring="softmax", groups=1, top_groups=1, renormalise=False, scale=1.0)
    usual = "softmax" if config.get("model_type") == "deepseek_v2" else "sigmoid"
    scoring = config.choice("scoring_func", list(_METHODS), usual)
    grouped = config.choice("topk_method", _METHODS[scoring], _METHODS[scoring][0]) != "greedy"
    top_k = config.integer("num_experts_per_tok")
    renormalise = config.flag("norm_topk_prob", scoring == "sigmoid")
    scale = config.number("routed_scaling_factor", 1.0)
    if scoring == "softmax":
        # V2 either renormalises or scales; its descendants do one and then the other.
        renormalise = renormalise and top_k > 1
        scale = 1.0 if renormalise else scale
    return RouterRule(
        top_k=top_k,
        scoring=scoring,
        groups=config.integer("n_group", 1) if grouped else 1,
        top_groups=config.integer("topk_group", 1) if grouped else 1,
        renormalise=renormalise,
        scale=scale,
    )


def check_router(rule: RouterRule, experts: int) -> None:
    if experts % rule.groups:
        raise Error(f"n_group ({rule.groups}) must divide n_routed_experts ({experts}).")
    if rule.top_groups > rule.groups:
        raise Error(f"topk_group ({rule.top_groups}) exceeds n_group ({rule.groups}).")
    if rule.top_k > (eligible := experts // rule.groups * rule.top_groups):
        raise Error(f"num_experts_per_tok ({rule.top_k}) exceeds the {eligible} experts that a token can choose from.")
    if rule.scoring == "sigmoid" and rule.groups > 1 and experts // rule.groups < 2:
        raise Error(f"n_group ({rule.groups}) must leave two experts in a group, which scores by its best two.")


def write_experts(rule: RouterRule, moe_layers: tuple[bool, ...]) -> dict[str, Any]:
    return {
        "first_k_dense_replace": (*moe_layers, True).index(True),
        "mlp_layer_types": ["sparse" if moe else "dense" for moe in moe_layers],
        "num_experts_per_tok": rule.top_k,
        "scoring_func": rule.scoring,
        "topk_method": _METHODS[rule.scoring][-1 if rule.groups > 1 else 0],
        "n_group": rule.groups,
        "topk_group": rule.top_groups,
        "norm_topk_prob": rule.renormalise,
        "routed_scaling_factor": rule.scale,
    }
