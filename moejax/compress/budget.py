"""Choosing types so that a file of a given size loses least, and keeping that choice as a plan."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.writer import padded_bytes
from moejax.checkpoints.output import write_json
from moejax.compress.recipe import fits, gguf_names
from moejax.errors import CheckpointError, MoejaxError, require_known
from moejax.paths import local_path
from moejax.quant import FORMATS
from moejax.quant.encode import ENCODED_TYPES, type_named
from moejax.quant.mixes import NEED_IMPORTANCE
from moejax.roles import OUTSIDE_LAYERS, TABLE, WeightName, is_packable, unpacked_type
from moejax.settings import Settings, read_json

Types = Mapping[WeightName, str]
_OUTDONE = ("Q4_0", "Q4_1", "MXFP4")  # by IQ4_NL, by Q5_0 for its half bit more, and by IQ4_XS
_OF_A_TABLE = "Q5_0"  # as in Q4_K_M
_BUCKETS = 4096
_FILLED = 0.99


def candidates(checkpoint: Checkpoint) -> dict[WeightName, list[str]]:
    """Each tensor's possible types, from the smallest. The embedding and head go no lower than in llama-quantize."""
    by_size = sorted(ENCODED_TYPES, key=lambda name: FORMATS[name].block_bytes / FORMATS[name].block_size)

    def of_matrix(role: str, columns: int) -> list[str]:
        if role == TABLE:  # what its errors cost cannot be measured, since a text meets few of its rows
            return [_OF_A_TABLE if fits(_OF_A_TABLE, columns) else "F16"]
        barred = {*_OUTDONE, *(NEED_IMPORTANCE if role in OUTSIDE_LAYERS else ())}
        return [name for name in by_size if name not in barred and fits(name, columns)] or ["F16"]

    return {
        name: of_matrix(name[1], tensor.shape[-1]) if is_packable(name[1]) else [unpacked_type(name[1])]
        for name, tensor in checkpoint.tensors.items()
    }


def cheapest(sizes: Sequence[Sequence[int]], costs: Sequence[Sequence[float]], least: int, most: int) -> list[int]:
    """Picks an option for each item, of total size at most `most` and if possible at least `least`.

    Each item's first option has size 0. This is a knapsack problem, solved by keeping the cheapest choice so far for
    each small range of sizes.
    """
    width = most // _BUCKETS + 1
    spent, paid, ways = np.zeros(1, np.int64), np.zeros(1), []
    for own_sizes, own_costs in zip(sizes, costs, strict=True):
        spent, paid = np.add.outer(spent, own_sizes).ravel(), np.add.outer(paid, own_costs).ravel()
        fitting = np.flatnonzero(spent <= most)
        fitting = fitting[np.argsort(paid[fitting], kind="stable")]
        _, first_in_bucket = np.unique(-(-spent[fitting] // width), return_index=True)
        best = fitting[first_in_bucket]
        ways.append(best)
        spent, paid = spent[best], paid[best]
    shortfall = np.maximum(least - spent, 0)
    way, choices = int(np.lexsort((paid, shortfall))[0]), []  # the cheapest of those that fall least short
    for best, own_sizes in zip(reversed(ways), reversed(sizes), strict=True):
        way, choice = divmod(int(best[way]), len(own_sizes))
        choices.append(choice)
    return choices[::-1]


@dataclass(frozen=True)
class Budget:
    checkpoint: Checkpoint
    size: int
    smallest: Types
    pinned: Collection[WeightName]
    file_bytes: Callable[[Types], int]

    def __post_init__(self) -> None:
        if self.size < self._least:
            condition = ", with the types that were set" if self.pinned else ""
            raise MoejaxError(
                f"this model does not fit in {self.size:,} bytes: its smallest file is {self._least:,} bytes "
                f"({math.ceil(self._least / 1e5) / 10:,} MB){condition}"
            )

    @cached_property
    def _least(self) -> int:
        return self.file_bytes(self.smallest)

    @cached_property
    def options(self) -> dict[WeightName, list[str]]:
        return candidates(self.checkpoint) | {name: [self.smallest[name]] for name in self.pinned}

    def spent_on(self, costs: Mapping[WeightName, Mapping[str, float]]) -> Types:
        """The cheapest types that fit the size. `costs` has a value for each of the `options`."""
        tensors, options, room = self.checkpoint.tensors, self.options, self.size - self._least
        sizes = [np.array([padded_bytes(kind, tensors[name].shape) for kind in options[name]]) for name in options]
        extras = [(own - own[0]).tolist() for own in sizes]
        prices = [[costs[name][kind] for kind in options[name]] for name in options]
        room = min(room, largest := sum(own[-1] for own in extras))
        while True:
            least = room - (0 if room == largest else int((1 - _FILLED) * self.size))
            types = {
                name: options[name][at] for name, at in zip(options, cheapest(extras, prices, least, room), strict=True)
            }
            # Larger tensors may need more parts, each with a header.
            if (excess := self.file_bytes(types) - self.size) <= 0:
                return types
            room = max(0, room - excess)


# Each tensor's type by its name in GGUF: a plan that users keep, edit and give back.

_VERSION_KEY, _VERSION = "format_version", 1


def require_plan_writable(path: Path, output: Path) -> None:
    """Checks the plan's path before quantizing begins. An existing file is replaced only if it is a plan."""
    path = local_path(path)
    if not path.parent.is_dir():
        raise MoejaxError(f"cannot write {path}: there is no folder {path.parent}")
    if path.resolve() == local_path(output).resolve():
        raise MoejaxError(f"the plan and the model would both be {path}; choose another name")
    with suppress(CheckpointError):
        if not path.exists() or "token_embd.weight" in read_json(path).values:
            return
    raise MoejaxError(f"{path} exists and is not a plan, so it is not replaced; choose another name")


def write_plan(path: Path, types: Mapping[str, str]) -> None:
    write_json(local_path(path), {_VERSION_KEY: _VERSION, **types})


def _by_weight(checkpoint: Checkpoint, given: Mapping[str, str]) -> dict[WeightName, str]:
    names, types = {label: name for name, label in gguf_names(checkpoint).items()}, {}
    for label in given:
        require_known("the tensor", label, names)
    for label, name in names.items():
        if is_packable(name[1]) and label not in given:
            raise MoejaxError(f"the types lack {label}; a plan names every matrix, and tensor_types changes a few")
        try:
            types[name] = kind = type_named(given.get(label, unpacked_type(name[1])))
        except MoejaxError as error:
            raise MoejaxError(f"for {label}, {error}") from None
        if not is_packable(name[1]) and kind not in ("F32", unpacked_type(name[1])):
            raise MoejaxError(f"{label} is always {unpacked_type(name[1])}, and cannot be {kind}")
        if not fits(kind, columns := checkpoint.tensors[name].shape[-1]):
            raise MoejaxError(f"{label} cannot be {kind}: its rows of {columns} are not whole blocks")
    return types


def read_plan(checkpoint: Checkpoint, plan: Mapping[str, str] | str | os.PathLike[str]) -> dict[WeightName, str]:
    """What is always F32 may be left out, and so may the version: `json.dump(report.types)` is a plan."""
    if isinstance(plan, Mapping):
        settings = Settings(Path("types"), plan)
    elif isinstance(plan, str | os.PathLike):
        settings = read_json(local_path(plan))
    else:
        raise MoejaxError(f"types is an earlier report's `types` or a JSON file of them, not {plan!r:.60}")
    settings.require_version(_VERSION, _VERSION_KEY, default=1)
    with settings.blamed():
        return _by_weight(checkpoint, {key: value for key, value in settings.values.items() if key != _VERSION_KEY})
