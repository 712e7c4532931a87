"""A tree of modules in one screen: repeated layers are folded, and a packed weight counts as the matrix that it is."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import jax
from flax import nnx

from moejax.display.markup import table, tag, view
from moejax.nn.block import role_of
from moejax.nn.tree import joined, named_modules, named_variables, value_of
from moejax.quant import AdaptedWeight
from moejax.quant.adapted import base_of
from moejax.quant.packed import DiskTable, OffloadedWeight, stored_bytes, type_name
from moejax.roles import EXPERT_MAP, ROLES, Shape

_HEAD = ("module", "class", "shape", "type", "parameters", "bytes")
_ROLES_IN_TURN = [*(role for role in ROLES if role not in ("norm", "head")), "norm", "head", ""]
_MOST_RUNS = 4  # of consecutive numbers, in a label
TrueShape = Callable[[str, str], Shape | None]  # from a weight's path and role, if a mesh may have padded it


class Weight(NamedTuple):
    role: str
    shape: Shape
    type_name: str
    bytes: int  # as a file would hold it
    rank: int  # of its adapter, or 0
    is_offloaded: bool

    @property
    def parameters(self) -> int:
        return math.prod(self.shape)

    @property
    def adapter_parameters(self) -> int:
        return math.prod(self.shape[:-2]) * self.rank * sum(self.shape[-2:])


def weights_in(module: nnx.Module, true_shape: TrueShape = lambda path, role: None) -> dict[str, Weight]:
    """The module's weights by path. Leaves that a JAX transformation has replaced with non-arrays are left out."""
    found = {}
    for path, node in named_variables(module).items():
        held, role = value_of(node), role_of(node)
        base = base_of(held)
        has_arrays = all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(base) or [None])
        has_arrays |= isinstance(base, DiskTable)
        if not has_arrays or role == EXPERT_MAP or path.startswith("_view."):
            continue
        shape = (role and true_shape(path, role)) or tuple(base.shape)
        if hasattr(base, "dtype"):
            size = math.prod(shape) * base.dtype.itemsize
        else:
            size = stored_bytes(type_name(base), shape)
        rank = held.update.rank if isinstance(held, AdaptedWeight) else 0
        found[path] = Weight(role, shape, type_name(base), size, rank, isinstance(base, OffloadedWeight | DiskTable))
    return found


def short_count(count: float, units: Sequence[str] = ("", "K", "M", "B")) -> str:
    power = min((len(str(round(float(f"{count:.3g}")))) - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:.3g}{units[power]}"


def short_size(size: int) -> str:
    return short_count(size, (" B", " kB", " MB", " GB", " TB"))


def in_runs(numbers: Iterable[int]) -> str:
    """Writes numbers as ranges, such as "0-2, 4-6"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    labels = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(labels if len(labels) <= _MOST_RUNS else [*labels[:2], "...", labels[-1]])


class _Node(NamedTuple):
    name: str
    kind: str  # its class, or for a weight nothing
    weight: Weight | None
    children: list["_Node"]

    @property
    def form(self) -> Any:
        """Nodes with the same form are folded together, whatever their weights' types and sizes."""
        return self.kind, tuple((child.name, child.form) for child in self.children)

    def weights(self) -> list[Weight]:
        return [self.weight] if self.weight else [weight for child in self.children for weight in child.weights()]


def _turn(node: _Node) -> int:
    """JAX sorts attributes by name, and a reader wants them as a token meets them."""
    return min((_ROLES_IN_TURN.index(weight.role) for weight in node.weights()), default=len(_ROLES_IN_TURN))


def _tree(module: nnx.Module, weights: Mapping[str, Weight]) -> _Node:
    nodes = {path: _Node("", type(each).__name__, None, []) for path, each in named_modules(module)}
    nodes |= {path: _Node("", "", weight, []) for path, weight in weights.items()}
    for path, node in list(nodes.items())[1:]:
        parent = path.rpartition(".")[0]
        while parent not in nodes:
            parent = parent.rpartition(".")[0]
        nodes[parent].children.append(node._replace(name=path.removeprefix(parent).lstrip(".")))
    for node in nodes.values():
        if node.kind != nnx.List.__name__:
            node.children.sort(key=_turn)
    return nodes[""]


def _shape_of(weights: Sequence[Weight]) -> str:
    axes = zip(*(weight.shape for weight in weights), strict=False)
    return " x ".join(f"{min(own):,}-{max(own):,}" if len(set(own)) > 1 else f"{own[0]:,}" for own in axes) or "scalar"


def _type_of(weights: Sequence[Weight]) -> str:
    names = list(dict.fromkeys(weight.type_name for weight in weights))
    notes = [" + LoRA"] if any(weight.rank for weight in weights) else []
    notes += [", offloaded"] if any(weight.is_offloaded for weight in weights) else []
    return "".join([", ".join(names) if len(names) <= 3 else f"{len(names)} types", *notes])


def _rows(alike: Sequence[_Node], name: str, depth: int) -> Iterator[list[str]]:
    """The table's rows for nodes of the same form. Counts are totals over the nodes."""
    first, weights = alike[0], [weight for node in alike for weight in node.weights()]
    if first.kind == nnx.List.__name__:
        by_form: dict[Any, list[_Node]] = {}
        for child in (child for node in alike for child in node.children):
            by_form.setdefault(child.form, []).append(child)
        for group in by_form.values():
            yield from _rows(group, joined(name, in_runs(sorted({int(child.name) for child in group}))), depth)
        return
    is_one_weight = first.weight is not None or [child.name for child in first.children] == ["weight"]
    counts = [short_count(sum(each.parameters for each in weights)), short_size(sum(each.bytes for each in weights))]
    details = [_shape_of(weights), _type_of(weights)] if is_one_weight and weights else ["", ""]
    yield ["  " * depth + name, first.kind, *details, *(counts if weights else ["", ""])]
    for children in () if is_one_weight else zip(*(node.children for node in alike), strict=True):
        yield from _rows(children, children[0].name, depth + 1)


@dataclass(frozen=True)
class Summary:
    title: str
    facts: list[tuple[str, str]]
    rows: list[list[str]]

    @classmethod
    def of(cls, module: nnx.Module, weights: Mapping[str, Weight], facts: Sequence[tuple[str, str]] = ()) -> "Summary":
        count, size = (sum(getattr(weight, name) for weight in weights.values()) for name in ("parameters", "bytes"))
        rows = [row for child in _tree(module, weights).children for row in _rows([child], child.name, 0)]
        return cls(f"{type(module).__name__}: {count:,} parameters in {short_size(size)}", list(facts), rows)

    def text(self) -> str:
        rows = [_HEAD, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        forms = [f"{side}{width}" for side, width in zip("<<<<>>", widths, strict=False)]  # counts on the right
        lines = ["  ".join(map(format, row, forms)).rstrip() for row in rows]
        return "\n".join([self.title, *(f"  {name:<10}{fact}" for name, fact in self.facts), *lines])

    def html(self) -> str:
        facts = (tag("div", tag("span", f"{name}: ", class_="mj-faint"), fact) for name, fact in self.facts)
        return view(tag("b", self.title), facts, tag("br"), table(_HEAD, self.rows, "mj-modules")).html
