"""How PEFT keeps an adapter: its settings, and the names and shapes of its factors."""

import math
import re
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from moejax.checkpoints.patterns import first_matches
from moejax.errors import require_integer, require_number
from moejax.quant import LowRank
from moejax.settings import Settings, printable, read_json

# The settings of a PEFT adapter: which can be honoured, and the rank and scale that they give each weight.

CONFIG = "adapter_config.json"
_VERSION = "0.22.0"  # whose layout is written
_FIRST_WITH_THIS_LAYOUT = (0, 19, 1)  # before it, the factors of fused experts stood for the transposed matrices
_MAX_RANK = 1 << 20
# Any other key that is set is refused, so that a variant newer than this list is too.
_UNDERSTOOD = {
    "peft_type", "peft_version", "task_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "target_parameters", "bias", "init_lora_weights", "ensure_weight_tying",
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    # They describe the run, or count only with a setting that is refused.
    "auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "runtime_config", "lora_dropout",
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config", "megatron_core",
    "qalora_group_size",
}  # fmt: skip
_STARTS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_settings(folder: Path) -> Settings:
    settings = read_json(folder / CONFIG)
    settings.choice("peft_type", ["LORA"])
    settings.choice("task_type", ["CAUSAL_LM"], "CAUSAL_LM")
    settings.choice("bias", ["none"], "none")
    if (start := settings.values.get("init_lora_weights")) not in _STARTS_THAT_KEEP_THE_BASE:
        raise settings.error("init_lora_weights", f"is {start!r:.60}, so the adapter may need changed base weights")
    settings.refuse_others(_UNDERSTOOD, "moejax supports only plain LoRA")
    return settings


def require_known_layout(settings: Settings, square: bool) -> None:
    """Refuses fused experts in PEFT's old layout. Without a version the shapes tell, unless the matrix is square."""
    version = settings.get("peft_version", str, "")
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version[:40])))
    if numbers < _FIRST_WITH_THIS_LAYOUT and (numbers or square):
        first = ".".join(map(str, _FIRST_WITH_THIS_LAYOUT))
        raise settings.error(
            "peft_version", f"is {printable(version) or 'missing'}, and before {first} experts had another layout"
        )


def listed(settings: Settings, key: str) -> Callable[[str], bool]:
    """Returns a test for the names that a list selects. An entry matches a whole name, or all of it after some dot."""
    entries = set(settings.get_list(key, str, []))
    return lambda name: any(name.split(".", dots)[-1] in entries for dots in range(name.count(".") + 1))


def _selected(settings: Settings, key: str, modules: Sequence[str]) -> list[bool]:
    if isinstance(pattern := settings.values.get(key), str):
        patterns = [".*" if pattern == "all-linear" else pattern]
        return [index is not None for index in first_matches(settings, key, patterns, modules)]
    return list(map(listed(settings, key), modules))


def require_targeted(settings: Settings, modules: Sequence[str]) -> None:
    """Refuses tensors for a module that the settings do not target, since PEFT would ignore them."""
    layers, targets = settings.get_list("layers_to_transform", int, []), settings.values.get("target_modules")
    wanted, excluded = (_selected(settings, key, modules) for key in ("target_modules", "exclude_modules"))
    for module, is_wanted, is_excluded in zip(modules, wanted, excluded, strict=True):
        by_layer = layers and isinstance(targets, list) and module not in targets
        elsewhere = by_layer and not any(f".layers.{layer}." in module for layer in layers)
        faults = {"target_modules": not is_wanted, "exclude_modules": is_excluded, "layers_to_transform": elsewhere}
        for key, leaves_out in faults.items():
            if leaves_out:
                raise settings.error(key, f"leaves out {module}, for which the adapter has tensors")


def _overridden(settings: Settings, key: str, usual: float, names: Sequence[str]) -> list[Any]:
    table = settings.get(key, dict, {})
    patterns, values = [rf"(.*\.)?({ending})" for ending in table], list(table.values())
    return [usual if index is None else values[index] for index in first_matches(settings, key, patterns, names)]


def ranks_and_scales(settings: Settings, names: Sequence[str]) -> list[tuple[int, float]]:
    """Returns the rank and the scale of each of these modules or parameters."""
    ranks = _overridden(settings, "rank_pattern", settings.get("r", int, 8), names)
    alphas = _overridden(settings, "alpha_pattern", settings.get("lora_alpha", float, 8), names)
    with settings.blamed():
        for name, rank, alpha in zip(names, ranks, alphas, strict=True):
            require_integer(f"the rank of {name}", rank, 1, _MAX_RANK)
            require_number(f"the alpha of {name}", alpha, 1e-12, 1e12)
    divisor = math.sqrt if settings.get("use_rslora", bool, False) else float
    return [(rank, alpha / divisor(rank)) for rank, alpha in zip(ranks, alphas, strict=True)]


def _usual_and_others(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    ((usual, _),) = Counter(values.values()).most_common(1)
    return usual, {re.escape(name): value for name, value in values.items() if value != usual}


def settings_for(modules: Mapping[str, LowRank], parameters: Mapping[str, LowRank]) -> dict[str, Any]:
    """Returns an adapter_config.json. It lists full names, so that it can express any choice of layers."""
    updates = {**modules, **parameters}
    rank, ranks = _usual_and_others({name: update.rank for name, update in updates.items()})
    alpha, alphas = _usual_and_others({name: update.scale * update.rank for name, update in updates.items()})
    kind = {"peft_type": "LORA", "peft_version": _VERSION, "task_type": "CAUSAL_LM", "inference_mode": True}
    sizes = {"r": rank, "lora_alpha": alpha, "rank_pattern": ranks, "alpha_pattern": alphas}
    return kind | sizes | {"target_modules": list(modules), "target_parameters": list(parameters) or None}


# Where PEFT keeps the two factors of an update, and in which shapes.

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every tensor


class Target(NamedTuple):
    """A weight of transformers' model that has an update."""

    weight: str
    shape: tuple[int, ...]
    is_parameter: bool  # PEFT adapts the array itself, and not the module that holds it
    is_table: bool = False  # an embedding, adapted as a module
    is_inner: bool = False  # another parameter of the module is adapted too, and its wrapper holds this one's

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def name(self) -> str:
        """The name by which adapter_config.json refers to it."""
        return self.weight if self.is_parameter else self.module

    @property
    def tensors(self) -> list[str]:
        factor = "lora_embedding_{}" if self.is_table else "lora_{}.weight"
        holder = f"{self.module}.base_layer" if self.is_inner else self.module
        return [f"{PREFIX}{holder}.{factor.format(letter)}" for letter in "AB"]

    def is_in(self, tensors: Container[str]) -> bool:
        return any(name in tensors for name in self.tensors)

    def shapes(self, rank: int) -> list[tuple[int, int]]:
        count, rows, columns = (1, *self.shape)[-3:]
        return [(rank, rows), (columns, rank)] if self.is_table else [(count * rank, columns), (rows, count * rank)]

    def stored(self, update: LowRank) -> list[Any]:
        """A's rows go expert by expert, but B's columns go rank by rank."""
        if self.is_table:
            return [update.b.T, update.a.T]
        b = update.b.transpose(1, 2, 0) if len(self.shape) == 3 else update.b
        return [factor.reshape(shape) for factor, shape in zip((update.a, b), self.shapes(update.rank), strict=True)]

    def update(self, first: Any, second: Any, scale: float) -> LowRank:
        """Undoes `stored`."""
        if self.is_table:
            return LowRank(second.T, first.T, scale)
        if len(self.shape) == 2:
            return LowRank(first, second, scale)
        count, rows, columns = self.shape
        return LowRank(first.reshape(count, -1, columns), second.reshape(rows, -1, count).transpose(2, 0, 1), scale)


def fused_targets(weights: tuple[str, str], down_shape: tuple[int, ...], chosen: Container[str]) -> list[Target]:
    """Returns the chosen ones among a layer's gate-up and down stacks."""
    (inward, outward), (count, hidden, width) = weights, down_shape
    both = (
        Target(inward, (count, 2 * width, hidden), is_parameter=True, is_inner=outward in chosen),
        Target(outward, down_shape, is_parameter=True),
    )
    return [target for target in both if target.weight in chosen]
