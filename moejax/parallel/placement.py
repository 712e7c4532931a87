"""Which device holds which expert."""

from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Int32, Real

from moejax.errors import MoejaxError, require_integer
from moejax.parallel.mesh import MAX_DEVICES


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
    room = -(-experts // devices)
    homes = np.arange(experts) * devices // max(1, experts)
    if placement is not None:
        homes = _as_table("the placement", placement, "iu")
    if homes.shape not in ((experts,), (layers, experts)):
        raise MoejaxError(f"the placement has shape {homes.shape}, for {layers} sparse layers of {experts} experts")
    if len(outside := homes[(homes < 0) | (homes >= devices)]):
        raise MoejaxError(f"the placement names device {outside[0]}, and the mesh's expert axis has {devices}")
    expert_map = np.empty((layers, experts), np.int32)
    for layer, row in enumerate(np.broadcast_to(homes, expert_map.shape)):
        for device in np.unique(row).tolist():
            if (count := (row == device).sum()) > room:
                raise MoejaxError(f"the placement gives device {device} {count} experts, and each has room for {room}")
            expert_map[layer, row == device] = device * room + np.arange(count)
    return expert_map


def occupants(expert_map: Int32[np.ndarray, " experts"], devices: int, values: Any) -> Int32[np.ndarray, " places"]:
    """For each place in the stacks, its expert's entry in `values`, or -1 if it is spare."""
    held = np.full(len(expert_map) + -len(expert_map) % devices, -1, np.int32)
    held[expert_map] = values
    return held


def _balance(loads: np.ndarray, devices: int) -> np.ndarray:
    """The busiest expert goes to the idlest device with room; then pairs swap while that relieves the busiest."""
    homes, totals, counts = np.empty(len(loads), np.int32), np.zeros(devices), np.zeros(devices, int)
    for expert in np.argsort(-loads, kind="stable"):
        home = homes[expert] = np.where(counts * devices < len(loads), totals, np.inf).argmin()
        totals[home] += loads[expert]
        counts[home] += 1
    for _ in loads:
        totals = np.bincount(homes, loads, devices)
        own = np.flatnonzero(homes == totals.argmax())
        moved = loads[own, None] - loads
        peaks = np.maximum(totals.max() - moved, totals[homes] + moved)
        if not peaks.size or peaks.min() >= totals.max():
            break
        leaving, coming = np.unravel_index(peaks.argmin(), peaks.shape)
        homes[[own[leaving], coming]] = homes[[coming, own[leaving]]]
    return homes


def balance_experts(loads: Real[ArrayLike, "*layers experts"], devices: int) -> Int32[np.ndarray, "*layers experts"]:
    """A `placement` for `load`: each expert's device on an `expert` axis of this size, for loads as even as it can."""
    require_integer("the number of devices", devices, 1, MAX_DEVICES)
    table = _as_table("the array of loads", loads, "iuf").astype(np.float64)
    if not (np.isfinite(table) & (table >= 0)).all():
        raise MoejaxError("loads must be finite and not negative")
    return np.apply_along_axis(_balance, -1, table, devices)
