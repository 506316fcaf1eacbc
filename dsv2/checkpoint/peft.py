"""LoRA adapters in PEFT's folders: `adapter_config.json` and `adapter_model.safetensors`.

A module's tensors are `base_model.model.NAME.lora_A.weight` [rank, in] and `lora_B.weight` [out, rank]. Routed experts
have a module each if the adapter was made with transformers 4. Since 5 they are two parameters of the module `experts`,
`gate_up_proj` and `down_proj`, whose factors are [experts·rank, in] and [out, rank·experts]. PEFT wraps that module
once for each, so the first parameter's name gains `.base_layer` when both have adapters.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import numpy as np

from dsv2.checkpoint import llama
from dsv2.checkpoint.adapters import unfrozen
from dsv2.checkpoint.export_folder import Tensors, to_host, write_export
from dsv2.checkpoint.factors import halves, rewrite_for_llama, side_by_side, stacked
from dsv2.checkpoint.parameters import parameters, weights_of
from dsv2.checkpoint.peft_config import PeftConfig, write_peft_config
from dsv2.checkpoint.shards import FLOATS, StoredTensor, read_header
from dsv2.checkpoint.sources import ADAPTER_CONFIG, Source, open_source, some_of
from dsv2.config import MAX_CONFIG_BYTES, Config
from dsv2.config.fields import Fields
from dsv2.errors import Error
from dsv2.files import Location, read_json
from dsv2.model import Model
from dsv2.model.lora import Frozen, Update, attach, check_free, projection_shapes, updates_of
from dsv2.model.module import modules
from dsv2.model.sharding import COLUMN_PARALLEL, placement
from dsv2_kernels.quantised import unpacked

WEIGHTS_FILE = "adapter_model.safetensors"

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"base_model\.model\.(?:model\.)?(.+)\.lora_([AB])\.weight")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(0|[1-9][0-9]{0,8})\.(\w+)")
_BARE = re.compile(r".+\.mlp\.(gate|experts(\.base_layer)?)")  # Modules whose parameters PEFT targets by name.
_HEAD = f"{_PREFIX}lm_head.base_layer.weight"  # PEFT keeps the head's own weight beside its adapter.

type Shapes = Mapping[str, tuple[int, ...]]
type Pair = tuple[StoredTensor, StoredTensor]


@dataclass(frozen=True)
class Fitted:
    """An adapter's values, arranged for one model."""

    updates: Mapping[str, Update]
    head: np.ndarray | None

    def put_on(self, model: Model) -> None:
        if self.head is not None:
            weight = jax.device_put(self.head, placement(model.mesh, COLUMN_PARALLEL))
            modules(model)["lm_head"].weight = Frozen(weight)  # type: ignore[attr-defined]
        attach(model, self.updates)


@dataclass(frozen=True)
class PeftAdapter:
    """A folder whose config and header have been checked."""

    source: Source
    config: PeftConfig
    pairs: Mapping[str, Pair]
    """Each module's `lora_A` and `lora_B`, by its name without prefixes."""
    head: StoredTensor | None

    @classmethod
    def open(cls, location: Location) -> "PeftAdapter":
        source = open_source(location, ADAPTER_CONFIG)
        if (path := source.find(ADAPTER_CONFIG)) is None:
            raise Error(f"{source.name} is not a PEFT adapter: it has no {ADAPTER_CONFIG}.")
        fields = Fields(read_json(path, limit=MAX_CONFIG_BYTES))
        try:
            config = PeftConfig.read(fields)
        except Error as error:
            raise Error(f"{source.name}/{ADAPTER_CONFIG}: {error}") from None
        if not source.has(WEIGHTS_FILE):
            raise Error(f"{source.name} has no {WEIGHTS_FILE}. Pickles, such as adapter_model.bin, are not read.")
        tensors = read_header(source.fetch([WEIGHTS_FILE])[WEIGHTS_FILE])
        head = tensors.pop(_HEAD, None)
        pairs = _pairs(source.name, tensors)
        linear = (name for name in pairs if not _BARE.fullmatch(name))
        if stray := [name for name in linear if not config.targets(_their_name(name))]:
            raise Error(f"{source.name} has adapters that its {ADAPTER_CONFIG} does not target: {some_of(stray)}.")
        return cls(source, config, pairs, head)

    def read(self, model: Model) -> Fitted:
        """Needs only the model's shapes."""
        config, shapes = model.config, projection_shapes(model)
        originals = _llama_projections(config)
        updates, of_llama = {}, {}
        by_expert: dict[str, dict[int, Update]] = defaultdict(dict)
        for name, pair in self.pairs.items():
            one, experts = _ONE_EXPERT.fullmatch(name), name.removesuffix(".base_layer")
            if name in originals and self._is_for_llama(name, shapes, originals):
                of_llama[name] = self._update(name, pair, originals[name])
            elif len(shapes.get(name, ())) == 2:
                updates[name] = self._update(name, pair, shapes[name])
            elif one and (stack := f"{one[1]}.{one[3]}") in shapes and int(one[2]) < config.n_routed_experts:
                by_expert[stack][int(one[2])] = self._update(name, pair, shapes[stack][1:])
            elif len(shapes.get(f"{experts}.down_proj", ())) == 3:
                updates |= self._fused(experts, pair, config)
            else:
                raise Error(f"{self.source.name} is for another model: this one has no projection {name}.")
        updates |= {stack: stacked(each, config.n_routed_experts) for stack, each in by_expert.items()}
        updates |= rewrite_for_llama(config, of_llama)
        check_free(model, updates)
        if self.head is None:
            return Fitted(updates, None)
        if "lm_head" not in updates:
            raise Error(f"{self.source.name} has {_HEAD} without an adapter for lm_head.")
        self.head.require(shapes["lm_head"], FLOATS)
        return Fitted(updates, self.head.read_all(model.dtype))

    def _is_for_llama(self, name: str, shapes: Shapes, originals: Shapes) -> bool:
        """Whether an adapter on a rewritten Llama was made for the original. Of their common names, q_proj differs."""
        if name.endswith("q_proj") and shapes[name] == originals[name]:
            raise Error(f"With one key head, nothing tells whether {name} is for the Llama or for its rewritten form.")
        return name not in shapes or (name.endswith("q_proj") and self.pairs[name][1].shape[:1] == originals[name][:1])

    def _fused(self, experts: str, pair: Pair, config: Config) -> dict[str, Update]:
        """The file does not name the parameter, but its shapes can fit only one."""
        count, width, hidden = config.n_routed_experts, config.moe_intermediate_size, config.hidden_size
        if (pair[0].shape[1:], pair[1].shape[:1]) == ((width,), (hidden,)):
            return {f"{experts}.down_proj": self._update(f"{experts}.down_proj", pair, (count, hidden, width))}
        both = halves(self._update(f"{experts}.gate_up_proj", pair, (count, 2 * width, hidden)))
        return {f"{experts}.{name}_proj": half for name, half in zip(("gate", "up"), both, strict=True) if half}

    def _update(self, path: str, pair: Pair, shape: tuple[int, ...]) -> Update:
        (*experts, outputs, inputs), (rank, scale) = shape, self.config.rank_and_scale(_their_name(path))
        count = experts[0] if experts else 1
        for tensor, wanted in zip(pair, ((count * rank, inputs), (outputs, rank * count)), strict=True):
            if tensor.shape != wanted:
                raise Error(
                    f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)}, where this model and a rank of "
                    f"{rank} imply {list(wanted)}. Is the adapter for another model?"
                )
            tensor.require(wanted, FLOATS)
        a, b = (tensor.read_all() for tensor in pair)
        return Update(a.reshape(*experts, rank, inputs).mT, b.reshape(outputs, rank, *experts).T, scale)


def _pairs(source: str, tensors: Mapping[str, StoredTensor]) -> dict[str, Pair]:
    factors = {match.groups(): tensor for name, tensor in tensors.items() if (match := _FACTOR.fullmatch(name))}
    if others := sorted(tensors.keys() - {tensor.name for tensor in factors.values()}):
        raise Error(f"{source} holds more than LoRA on projections, which is all that dsv2 applies: {some_of(others)}.")
    if not factors:
        raise Error(f"{source}/{WEIGHTS_FILE} holds no adapter.")
    for name, _ in factors:
        if missing := [half for half in "AB" if (name, half) not in factors]:
            raise Error(f"{source}/{WEIGHTS_FILE} lacks the lora_{missing[0]} of {name}.")
    return {name: (factors[name, "A"], factors[name, "B"]) for name, _ in factors}


def _llama_projections(config: Config) -> Shapes:
    """Those of the original, if the model is a rewritten Llama."""
    shapes = llama.llama_shapes(config) if llama.is_rewritten(config) else {}
    return {name.removeprefix("model.").removesuffix(".weight"): s for name, s in shapes.items() if "_proj" in name}


def _their_name(path: str) -> str:
    """What PEFT targets. A router is no linear module in transformers, so that is its weight."""
    return path if path == "lm_head" else f"model.{path}{'.weight' if path.endswith('.mlp.gate') else ''}"


def export_adapters(model: Model, folder: Location, *, overwrite: bool) -> None:
    if not (on_devices := updates_of(model)):
        raise Error("format='peft' saves adapters, and this model has none. dsv2.add_lora gives it some.")
    if any(isinstance(each, Frozen) for each in parameters(model).values()) and (trained := unfrozen(model)):
        raise Error(f"format='peft' would lose what is trained beside the adapters: {some_of(trained)}.")
    updates = {path: Update(to_host(a), to_host(b), scale) for path, (a, b, scale) in on_devices.items()}
    fused = _with_experts_fused(updates, model.config)
    tensors: Tensors = {}
    for path, update in fused.items():
        name = _their_name(path).removesuffix(".weight")
        if update.a.ndim == 3:
            is_inner = path.endswith("gate_up_proj") and path.replace("gate_up", "down") in fused
            name = name.rpartition(".")[0] + (".base_layer" if is_inner else "")
        tensors[f"{_PREFIX}{name}.lora_A.weight"] = update.a.mT.reshape(-1, update.a.shape[-2])
        tensors[f"{_PREFIX}{name}.lora_B.weight"] = update.b.T.reshape(update.b.shape[-1], -1)
    if "lm_head" in updates:
        tensors[_HEAD] = to_host(unpacked(weights_of(model)["lm_head.base_module.weight"]))
    named = {_their_name(path): update for path, update in fused.items()}
    bare = {name: update for name, update in named.items() if update.a.ndim == 3 or name.endswith(".weight")}
    config = write_peft_config({name: update for name, update in named.items() if name not in bare}, bare)
    texts = {ADAPTER_CONFIG: json.dumps(config, indent=2) + "\n"}
    write_export(folder, "peft", {WEIGHTS_FILE: lambda: tensors}, texts, overwrite=overwrite)
    originals = _llama_projections(model.config)
    if originals and any(path.endswith("q_proj") or path not in {*originals, "lm_head"} for path in updates):
        warnings.warn(
            f"The adapter in {folder} fits the rewritten model, not the Llama that it came from. For PEFT, write its "
            "base with `dsv2 convert --format safetensors`.",
            stacklevel=3,
        )


def _with_experts_fused(updates: Mapping[str, Update], config: Config) -> dict[str, Update]:
    fused = {}
    for path, update in updates.items():
        experts, _, name = path.rpartition(".")
        if update.a.ndim == 3 and name != "down_proj":
            both = [updates.get(f"{experts}.{half}_proj") for half in ("gate", "up")]
            fused[f"{experts}.gate_up_proj"] = side_by_side(both, config.moe_intermediate_size)
        else:
            fused[path] = update
    return fused
