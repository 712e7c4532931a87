"""Arranging devices along the `data` and `expert` axes, and experts on those devices."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh
from jaxtyping import ArrayLike, Int32, Real

from moejax.errors import MoejaxError, require_integer, require_one_of

AXES = DATA, EXPERT = "data", "expert"
AUTO = "auto"  # in place of a mesh's sizes
MAX_DEVICES = 1 << 16
# Each device sorts through all of a sequence's tokens to find its own, so a wider `expert` axis works ever less well.
_USUAL_EXPERT_AXIS = 8


def axis_sizes(sizes: Mapping[str, int]) -> tuple[int, int]:
    """The sizes of the `data` and `expert` axes. An axis that is left out has size 1."""
    if not isinstance(sizes, Mapping):
        raise MoejaxError(f'a mesh is a table such as {{"data": 1, "expert": 4}}, or "auto", not {sizes!r:.60}')
    for axis, size in sizes.items():
        require_one_of("the mesh axis", axis, AXES)
        require_integer(f"the size of the mesh's {axis} axis", size, 1, MAX_DEVICES)
    return int(sizes.get(DATA, 1)), int(sizes.get(EXPERT, 1))


def compile_alike(devices: Sequence[Any]) -> None:
    """Keeps Python's call stack out of programs that CPUs of several processes run together.

    XLA tags their messages with a hash of the program, source locations included (seen in JAX 0.12.1). Processes that
    reached it by different calls, or from different folders, would wait for each other's tags until Gloo times out.
    """
    if devices[0].platform == "cpu" and len({device.process_index for device in devices}) > 1:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def _slice_of(device: Any) -> int:
    """A slice is a set of devices with fast links between them: a TPU slice, a node's GPUs, or all CPUs."""
    return 0 if device.platform == "cpu" else getattr(device, "slice_index", 0)


def slice_size(devices: Sequence[Any]) -> int:
    """The greatest common divisor of the slices' sizes."""
    return int(np.gcd.reduce(list(Counter(map(_slice_of, devices)).values())))


def default_sizes(
    devices: int, in_a_slice: int, fits: Callable[[int], bool], splits_attention: Callable[[int], bool]
) -> dict[str, int]:
    """The sizes of a mesh of all the devices. `fits` and `splits_attention` each take a size of the `expert` axis."""

    def merit(size: int) -> tuple[bool, bool, int]:
        nearness = size if size <= _USUAL_EXPERT_AXIS else -size
        return in_a_slice % size == 0, splits_attention(size), nearness

    possible = [size for size in range(1, devices + 1) if devices % size == 0 and fits(size)]
    expert = max(possible, key=merit, default=devices)
    return {DATA: devices // expert, EXPERT: expert}


def _arranged(devices: Sequence[Any], data: int, expert: int, are_all: bool) -> np.ndarray:
    """On whole slices of TPUs, JAX knows which chips are neighbours."""
    slices = len(set(map(_slice_of, devices)))
    if devices[0].platform != "tpu" or not are_all or data % slices:
        return np.array(devices).reshape(data, expert)
    if slices == 1:
        return mesh_utils.create_device_mesh((data, expert), devices, allow_split_physical_axes=True)
    within, across = (data // slices, expert), (slices, 1)
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """Takes as many devices as it needs. `expert` is the inner axis, so its exchanges stay in a slice if they can."""
    data, expert = axis_sizes(sizes)
    devices = sorted(devices, key=_slice_of)  # a scheduler may number the processes across the nodes
    name, needed = f"the mesh data={data}, expert={expert}", data * expert
    if needed > len(devices):
        platform = devices[0].platform
        advice = f"; JAX_NUM_CPU_DEVICES={needed} makes virtual ones" if platform == "cpu" else ""
        raise MoejaxError(f"{name} needs {needed} devices, and JAX finds {len(devices)} ({platform}){advice}")
    if idle := {d.process_index for d in devices} - {d.process_index for d in devices[:needed]}:
        raise MoejaxError(f"{name} takes {needed} of {len(devices)} devices, which leaves process {min(idle)} none")
    compile_alike(devices)
    return Mesh(_arranged(devices[:needed], data, expert, are_all=needed == len(devices)), AXES)


# Which device holds which expert.


def _as_table(what: str, values: Any, kinds: str) -> np.ndarray:
    try:
        table = np.asarray(values)
    except ValueError:
        raise MoejaxError(f"{what} has rows that differ in length") from None
    if table.ndim not in (1, 2) or table.size == 0 or table.dtype.kind not in kinds:
        raise MoejaxError(f"{what} must have a number for each layer and expert, not {table.dtype} of {table.shape}")
    return table


def expert_maps(placement: Any, layers: int, experts: int, devices: int) -> Int32[np.ndarray, "layers experts"]:
    """Where each expert lies in its layer's stack, of which every device holds an equal run of places."""
    experts_per_device = -(-experts // devices)
    device_of_expert = np.arange(experts) * devices // max(1, experts)
    if placement is not None:
        device_of_expert = _as_table("the placement", placement, "iu")
    if device_of_expert.shape not in ((experts,), (layers, experts)):
        raise MoejaxError(
            f"the placement has shape {device_of_expert.shape}, for {layers} sparse layers of {experts} experts"
        )
    if len(outside := device_of_expert[(device_of_expert < 0) | (device_of_expert >= devices)]):
        raise MoejaxError(f"the placement names device {outside[0]}, and the mesh's expert axis has {devices}")
    expert_map = np.empty((layers, experts), np.int32)
    for layer, row in enumerate(np.broadcast_to(device_of_expert, expert_map.shape)):
        for device in np.unique(row).tolist():
            if (count := (row == device).sum()) > experts_per_device:
                raise MoejaxError(
                    f"the placement gives device {device} {count} experts, and each has room for {experts_per_device}"
                )
            expert_map[layer, row == device] = device * experts_per_device + np.arange(count)
    return expert_map


def occupants(expert_map: Int32[np.ndarray, " experts"], devices: int, values: Any) -> Int32[np.ndarray, " places"]:
    """For each place in the stacks, its expert's entry in `values`, or -1 if it is spare."""
    held = np.full(len(expert_map) + -len(expert_map) % devices, -1, np.int32)
    held[expert_map] = values
    return held


def _balance(loads: np.ndarray, devices: int) -> np.ndarray:
    """The busiest expert goes to the idlest device with room; then pairs swap while that relieves the busiest."""
    device_of_expert, totals, counts = np.empty(len(loads), np.int32), np.zeros(devices), np.zeros(devices, int)
    for expert in np.argsort(-loads, kind="stable"):
        device = device_of_expert[expert] = np.where(counts * devices < len(loads), totals, np.inf).argmin()
        totals[device] += loads[expert]
        counts[device] += 1
    for _ in loads:
        totals = np.bincount(device_of_expert, loads, devices)
        own = np.flatnonzero(device_of_expert == totals.argmax())
        moved = loads[own, None] - loads
        peaks = np.maximum(totals.max() - moved, totals[device_of_expert] + moved)
        if not peaks.size or peaks.min() >= totals.max():
            break
        leaving, coming = np.unravel_index(peaks.argmin(), peaks.shape)
        device_of_expert[[own[leaving], coming]] = device_of_expert[[coming, own[leaving]]]
    return device_of_expert


def balance_experts(loads: Real[ArrayLike, "*layers experts"], devices: int) -> Int32[np.ndarray, "*layers experts"]:
    """Returns a `placement` for `load` that spreads a trace's `loads` evenly over this many devices."""
    require_integer("the number of devices", devices, 1, MAX_DEVICES)
    table = _as_table("the array of loads", loads, "iuf").astype(np.float64)
    if not (np.isfinite(table) & (table >= 0)).all():
        raise MoejaxError("loads must be finite and not negative")
    return np.apply_along_axis(_balance, -1, table, devices)
