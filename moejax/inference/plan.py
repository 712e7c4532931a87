"""What a model needs of devices that need not be present."""

import math
import re
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from moejax.errors import MoejaxError, require_integer, require_one_of
from moejax.inference.hardware import DISK_GIGABYTES_PER_SECOND, HARDWARE, HOST_GIGABYTES_PER_SECOND, Hardware
from moejax.inference.residence import Residence, least_bytes, residence_of, room_in
from moejax.inference.runner import largest_chunk
from moejax.kernels.memory import host_bytes
from moejax.models.family import Outline
from moejax.nn.config import ModelConfig
from moejax.parallel import Splits
from moejax.parallel.mesh import AUTO, MAX_DEVICES, axis_sizes
from moejax.parallel.rules import sequences_per_device
from moejax.sizes import parse_size


@dataclass(frozen=True)
class Offloading:
    """How a model runs that does not fit. Bytes are those of one device, and its share of its host and disk."""

    layers: int
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    decode_bound_tokens_per_second: float  # if routing is even


@dataclass(frozen=True)
class Plan:
    """What a model needs, and how fast it can decode. Sizes are for one device."""

    mesh: dict[str, int]
    split: list[str]
    weight_bytes: int
    cache_bytes: int
    temporary_bytes: int
    bytes_per_device: int
    available_bytes: int
    fits: bool
    decode_bound_tokens_per_second: float  # for all the batch together, with an empty cache
    decode_bound_at_full_context: float
    offloading: Offloading | None  # None if it is not needed, or would not be enough


def _parse_devices(text: str, host_memory: int | None) -> tuple[Hardware, int]:
    if host_memory and text.strip().lower() == "cpu":
        return Hardware("cpu", "cpu", host_memory / 2**30, HOST_GIGABYTES_PER_SECOND, 0), 1
    if not (match := re.fullmatch(r"([\w-]+)(?::(\d{1,6}(?:x\d{1,6}){0,2}))?", text.strip().lower())):
        raise MoejaxError(f"devices are given as in h100:4 or v5e:4x4, not {text!r:.60}")
    require_one_of("the device", match[1], HARDWARE)
    count = math.prod(map(int, (match[2] or "1").split("x")))
    require_integer("the number of devices", count, 1, MAX_DEVICES)
    return HARDWARE[match[1]], count


def devices_and_mesh(
    outline: Outline, devices: str, mesh: Any, host_memory: int | None = None
) -> tuple[Hardware, int, int]:
    """Returns the hardware and the sizes of `data` and `expert`, which by default are an automatic mesh's."""
    hardware, count = _parse_devices(devices, host_memory)
    if mesh is None or mesh == AUTO:
        mesh = outline.default_mesh(hardware.backend, count, hardware.in_a_slice(count), hardware.available_bytes())
    data, expert = axis_sizes(mesh)
    if data * expert > count:
        raise MoejaxError(f"the mesh data={data}, expert={expert} needs {data * expert} devices, and there are {count}")
    return hardware, data, expert


def split_roles(outline: Outline, splits: Splits) -> list[str]:
    matrices = sorted({spec.role for spec in outline.specs.values() if len(spec.shape) == 2} & splits.roles)
    return [] if splits.devices == 1 else ["experts"] * bool(outline.config.sparse_layers) + matrices


def _temporary_bytes(config: ModelConfig, tokens: int, devices: int) -> int:
    """At its peak a step holds every assignment's input and output in bfloat16, in tiles that experts half fill."""
    rows = tokens * max(1, config.experts_per_token) + 128 * -(-config.expert_count // devices)
    return 2 * rows * (2 * config.hidden_size + config.expert_width) + 4 * tokens * 4 * config.hidden_size


def _seconds_to_read(residence: Residence) -> float:
    """The time to read all the offloaded experts once."""
    return (
        residence.offloaded_bytes / HOST_GIGABYTES_PER_SECOND + residence.disk_bytes / DISK_GIGABYTES_PER_SECOND
    ) / 1e9


def make_plan(
    outline: Outline,
    devices: str,
    mesh: Any,
    context: int | None,
    batch: int,
    memory: str | None = None,
    host_memory: str | None = None,
) -> Plan:
    """By default the context is 8,192, or the model's if that is less, and the host has this machine's memory."""
    host = host_bytes() if host_memory is None else parse_size("the host's memory", host_memory)
    config, (hardware, data, expert) = outline.config, devices_and_mesh(outline, devices, mesh, host)
    context = min(8192, config.max_positions) if context is None else context
    require_integer("for this model, the context", context, 1, config.max_positions)
    require_integer("the batch", batch, 1, 1 << 24)
    splits, sequences = outline.splits(hardware.backend, expert), sequences_per_device(batch, data)
    weights = outline.weight_bytes(hardware.backend, splits)
    cache = outline.cache_bytes(hardware.backend, splits, sequences, context, jnp.bfloat16)
    temporaries = _temporary_bytes(config, max(sequences, min(context, largest_chunk(hardware.backend))), expert)

    # The busiest device reads at least an even share of the distinct experts that a batch is expected to choose.
    experts = max(1, config.expert_count)
    distinct = experts * (1 - (1 - config.experts_per_token / experts) ** sequences)
    read_share = math.ceil(round(distinct / expert, 6)) / math.ceil(experts / expert)
    read = sum(
        size * (read_share if len(outline.specs[name].shape) == 3 else 1)
        for name, size in weights.items()
        if name[1] != "embedding" or config.tied_embeddings
    )
    total, available = sum(weights.values()) + cache + temporaries, hardware.available_bytes()
    room = sum(weights.values()) if total <= available else room_in(available - cache)
    if memory is not None:
        limit = parse_size("memory", memory)
        room = limit if limit + cache + temporaries <= available else min(limit, room)
    host_room = room_in(host) // hardware.in_a_slice(data * expert)
    residence, offloading = residence_of(outline, hardware.backend, splits, room, host_room), None
    if residence.offloaded_layers and least_bytes(outline, hardware.backend, splits) <= room:
        on_device = read - read_share * (sum(weights.values()) - residence.device_bytes)
        seconds = on_device / hardware.gigabytes_per_second / 1e9 + read_share * _seconds_to_read(residence)
        sizes = residence.device_bytes, residence.host_bytes, residence.disk_bytes
        offloading = Offloading(len(residence.offloaded_layers), *sizes, batch / seconds)
    return Plan(
        {"data": data, "expert": expert},
        split_roles(outline, splits),
        sum(weights.values()),
        cache,
        temporaries,
        total,
        available,
        total <= available,
        batch * hardware.gigabytes_per_second * 1e9 / read,
        batch * hardware.gigabytes_per_second * 1e9 / (read + cache),
        offloading,
    )
