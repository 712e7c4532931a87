"""The one check of a checkpoint's weights against its settings, and so against each other. It reads headers only."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from moejax.checkpoints.tensors.published import JOINED, Order
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Reordered, Rows, Stack
from moejax.errors import CheckpointError
from moejax.models.family import weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant.packed import described
from moejax.roles import Shape, WeightName, axes_of, axis_name

MERGED = {  # the parts, in the order of their rows
    "gate_up": ("gate", "up"),
    "qkv": ("query", "key", "value"),
    "delta_joined": JOINED,
    "delta_channels_gate": JOINED,
    "delta_strength_and_step": ("delta_strength", "delta_step"),
    "mixer_streams_down_inject": ("mixer_streams_down", "mixer_streams_inject"),
    "mlp_streams_down_inject": ("mlp_streams_down", "mlp_streams_inject"),
}


class Merged(NamedTuple):
    """Several weights in one tensor."""

    tensor: StoredTensor
    roles: Sequence[str]
    rows: Order | None = None  # of the one that was asked for, if they are no single run


class Numbered(NamedTuple):
    """A tensor for each expert."""

    pattern: str  # of their names, with {} for the number
    matrices: Mapping[int, StoredTensor]


Found = StoredTensor | Merged | Numbered


def _require_shape(tensor: StoredTensor, shape: Shape, role: str, in_stack: bool = False) -> None:
    if tensor.shape == shape:
        return
    axes = zip(axes_of(role, in_stack or len(shape) == 3)[::-1], tensor.shape[::-1], shape[::-1], strict=False)
    faults = [f": its {axis_name(axis)} is {found}, not {wanted}" for axis, found, wanted in axes if found != wanted]
    fault = faults[0] if faults and len(tensor.shape) == len(shape) else ""
    raise tensor.error(f"has shape {tensor.shape}, where the settings give {shape}{fault}")


def _as_runs(numbers: Collection[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    runs = [str(first) if first == last else f"{first} to {last}" for first, last in zip(firsts, lasts, strict=True)]
    return ", ".join(runs if len(runs) <= 8 else [*runs[:8], "..."])


def _kind(matrix: StoredTensor) -> str:
    return described(matrix.type_name, matrix.extras)


def _stacked(experts: Numbered, shape: Shape, role: str) -> Stack:
    found, wanted = experts.matrices, range(shape[0])
    if odd := found.keys() ^ wanted:
        raise CheckpointError(
            f"{min(found[min(found)].files).parent}: tensor {experts.pattern.format(min(odd))} "
            f"{'is missing' if min(odd) in wanted else 'has no place'}: the experts are numbered {_as_runs(found)}, "
            f"where the settings give {_as_runs(wanted)}"
        )
    for matrix in found.values():
        _require_shape(matrix, shape[1:], role, in_stack=True)
        if _kind(matrix) != _kind(found[0]):
            raise matrix.error(f"is {_kind(matrix)}, where {found[0].name}, in the same stack, is {_kind(found[0])}")
    return Stack.of([found[number] for number in wanted])


def _part(tensor: StoredTensor, order: Order | None, parts: Mapping[str, Shape], role: str) -> StoredTensor:
    rows, shape = [shape[-2] for shape in parts.values()], parts[role]
    _require_shape(tensor, (*shape[:-2], sum(rows), shape[-1]), role)
    if order is not None:
        return Reordered.of(tensor, order)
    return Rows.of(tensor, sum(rows[: list(parts).index(role)]), shape[-2])


def validated_weights(
    config: ModelConfig, find: Callable[[int | None, str, Shape], Found], absent: Container[WeightName] = ()
) -> dict[WeightName, StoredTensor]:
    """Every loader's `find` gives a layer's weight as its files have it, of whatever shape.

    The `absent` are those that custom modules have dropped.
    """
    shapes, weights = weight_shapes(config), {}
    for (layer, role), shape in shapes.items():
        if (layer, role) in absent:
            continue
        found = find(layer, role, shape)
        if isinstance(found, Numbered):
            found = _stacked(found, shape, role)
        elif isinstance(found, Merged):
            found = _part(found.tensor, found.rows, {part: shapes[layer, part] for part in found.roles}, role)
        _require_shape(found, shape, role)
        weights[layer, role] = found
    return weights


def require_whole(tensors: Iterable[StoredTensor]) -> None:
    for tensor in tensors:
        for piece in (tensor, *tensor.extras.values()):
            piece.require_whole()
