"""Where a model's experts live: on the device, in the host's memory, or on disk."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from moejax.models.family import Outline
from moejax.parallel import Splits

_LEFT_BYTES, _LEFT_SHARE = 2 * 10**9, 0.1  # both, for all that is not weights


@dataclass(frozen=True)
class Residence:
    """Where the weights live. Sizes are for one device."""

    device_bytes: int
    offloaded_layers: tuple[int, ...] = ()
    offloaded_bytes: int = 0  # their experts, as the host holds them
    host_bytes: int = 0  # of those. The rest are on disk

    @property
    def disk_bytes(self) -> int:
        return self.offloaded_bytes - self.host_bytes


def _expert_bytes(outline: Outline, backend: str, splits: Splits) -> Counter[Any]:
    """The size of the experts, by layer."""
    sizes: Counter[Any] = Counter()
    for name, size in outline.weight_bytes(backend, splits).items():
        if len(outline.specs[name].shape) == 3:
            sizes[name[0]] += size
    return sizes


def least_bytes(outline: Outline, backend: str, splits: Splits) -> int:
    """The least memory for weights: all but the experts, and on a CPU room for one expert of each size."""
    experts = _expert_bytes(outline, backend, splits)
    rest = sum(outline.weight_bytes(backend, splits).values()) - experts.total()
    one_each = {size // -(-outline.config._experts_in(layer) // splits.devices) for layer, size in experts.items()}
    return rest + (sum(one_each) if backend == "cpu" else 0)


def room_in(free: float) -> int:
    """What weights may take of the memory that is free, if they cannot all be there and no limit is given."""
    return max(0, int(free * (1 - _LEFT_SHARE) - _LEFT_BYTES))


def residence_of(outline: Outline, backend: str, splits: Splits, device_room: int, host_room: int) -> Residence:
    """An accelerator keeps the experts of as many layers as fit, and its host those of the others, as far as it can.

    A CPU's own room is its host's. It offloads them all, so that the most used can stay whatever their layer.
    """
    on_device, experts = sum(outline.weight_bytes(backend, splits).values()), _expert_bytes(outline, backend, splits)
    if on_device <= device_room:
        return Residence(on_device)
    layers = []
    while experts and (backend == "cpu" or on_device > device_room):
        layer, size = experts.popitem()
        layers.append(layer)
        on_device -= size
    as_on_host = _expert_bytes(outline, "cpu", splits)
    offloaded = sum(as_on_host[layer] for layer in layers)
    room = device_room - on_device if backend == "cpu" else host_room
    return Residence(on_device, tuple(sorted(layers)), offloaded, max(0, min(offloaded, room)))
