"""Loading a model that does not fit: deciding where its experts go, putting them there, and saying so."""

import sys
import time
from collections.abc import Container, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from moejax.checkpoints.held_files import HeldFile
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.decoder import Decoder
from moejax.decoder.building import Weights
from moejax.errors import CheckpointError, MoejaxError
from moejax.inference.residence import Residence, least_bytes, residence_of, room_in
from moejax.kernels import Kernels, native
from moejax.kernels.memory import free_bytes, free_host_bytes, make_room_on_host
from moejax.kernels.offloading.products import experts_on_host
from moejax.kernels.offloading.store import ByLayer, ExpertStore
from moejax.models.family import Outline
from moejax.nn.config import ModelConfig
from moejax.parallel import Partition, Shard
from moejax.parallel.job import from_every_process
from moejax.progress import progress
from moejax.quant.packed import OffloadedWeight, offloaded_in
from moejax.roles import EXPERT_MAP, FEED_FORWARD, WeightName
from moejax.sizes import in_words

_TIMED_LAYERS = 4


def obstacle_to_offloading(kernels: Kernels) -> str | None:
    if kernels.backend == "reference":
        return "the reference backend cannot offload experts"
    reason = native.unavailable(kernels.target)
    return reason and f"offloaded experts need the cpu backend, and {reason}"


def _least_of_all(partition: Partition, size: int) -> int:
    """So that all the processes of a job choose alike."""
    if not partition.spans_processes:
        return size
    return min(map(int.from_bytes, from_every_process(max(0, size).to_bytes(8))))


def choose_residence(
    outline: Outline, partition: Partition, memory: int | None, cache_bytes: int, what: str
) -> Residence:
    """Whatever fits is loaded whole."""
    backend, splits, devices = partition.kernels.backend, partition.splits, partition.replicated.addressable_devices
    sizes = outline.weight_bytes(backend, splits).values()
    sharing = len(devices) if partition.device.platform == "cpu" else 1  # virtual devices share the host's memory
    if partition.device.platform == "cpu" or sum(sizes) > free_bytes(partition.device):
        make_room_on_host(sharing * (min(sum(sizes), memory or sum(sizes)) + max(cache_bytes, *sizes)))
    free = _least_of_all(partition, min(map(free_bytes, devices)) // sharing)
    fits = sum(sizes) + max(cache_bytes, *sizes) <= free
    if fits and (memory is None or sum(sizes) <= memory):
        return Residence(sum(sizes))
    least = least_bytes(outline, backend, splits)
    if memory is not None and memory < least:
        raise MoejaxError(
            f"{what} needs {in_words(least)} even with its experts offloaded, and memory is {in_words(memory)}"
        )
    room = max(least, room_in(sharing * (free - cache_bytes)) // sharing)
    if memory is not None:
        room = memory if memory < sum(sizes) and memory + cache_bytes <= free else min(memory, room)
    host_room = _least_of_all(partition, room_in(free_host_bytes()) // len(devices))
    return residence_of(outline, backend, splits, room, host_room)


def crowds_out_its_file(residence: Residence, partition: Partition) -> bool:
    """Whether the host lacks the memory to cache the file beside the weights that it holds."""
    held = residence.host_bytes + (residence.device_bytes if partition.device.platform == "cpu" else 0)
    size = held + residence.device_bytes + residence.offloaded_bytes
    return size * len(partition.replicated.addressable_devices) > free_host_bytes()


def store_for(residence: Residence, tensors: Mapping[WeightName, StoredTensor], partition: Partition) -> ExpertStore:
    devices = len(partition.replicated.addressable_devices)
    direct, stamps = crowds_out_its_file(residence, partition), dict[Path, Any]()
    sources = {layer: {role: tensors[layer, role] for role in FEED_FORWARD} for layer in residence.offloaded_layers}

    def held_file(path: Path) -> HeldFile:
        """A program that is still running when its model goes opens the file again."""
        file = HeldFile(path, direct)
        if stamps.setdefault(path, file.stamp) != file.stamp:
            raise CheckpointError(f"{path} has changed since the model was loaded")
        return file

    def opened() -> ByLayer:
        hold = cache(held_file)
        return {layer: {role: own[role].held_by(hold) for role in own} for layer, own in sources.items()}

    return ExpertStore(sources, opened, residence.host_bytes * devices, residence.disk_bytes > 0)


def offloaded_weight(store: ExpertStore, name: Any, tensor: StoredTensor, part: Shard | None) -> Any:
    (layer, role), experts = name, part.indices if part else np.arange(tensor.shape[0])
    extras = {extra: tensor.read_extra(extra, experts) for extra in tensor.extras}
    numbers: Any = store.numbers_of(layer, experts)
    return OffloadedWeight(numbers, store, role, tensor.type_name, tensor.shape[1], tensor.shape[2], **extras)


def offloaded_apart_from(model: Decoder, changed: Container[WeightName]) -> Weights:
    """The weights that a model made from this one can leave where they are, with their layers' maps on a mesh."""
    weights = model.weights()
    kept = {name: weight for name, weight in weights.items() if name not in changed and offloaded_in(weight)}
    return kept | {
        (layer, EXPERT_MAP): weights[layer, EXPERT_MAP] for layer, _ in kept if (layer, EXPERT_MAP) in weights
    }


def _seconds_for_a_token(store: ExpertStore, config: ModelConfig) -> float:
    """In the offloaded layers, if routing is even. A few are timed as they read a token's experts, and then again."""
    layers = [numbers for numbers in store.own_numbers() if len(numbers)]
    x, count = np.ones((1, config.hidden_size), np.float32), min(config.experts_per_token, *map(len, layers))
    apply = partial(experts_on_host, store, config.expert_width, [np.empty_like(x)], x)

    def seconds_for_a_layer(experts: slice) -> float:
        start = time.perf_counter()
        for numbers in layers[:_TIMED_LAYERS]:
            apply(numbers[None, None, experts], np.ones((1, count), np.float32))
        return (time.perf_counter() - start) / len(layers[:_TIMED_LAYERS])

    seconds_for_a_layer(slice(-count, None))  # memory is slow the first time that it is used
    if store.reads_from_disk:
        store.vacate()
    reading, without_reading = (seconds_for_a_layer(slice(count)) for _ in range(2))
    kept = min(1, store.budget / store.own_bytes)
    return len(layers) * (kept * without_reading + (1 - kept) * reading)


def open_store(store: ExpertStore, residence: Residence, config: ModelConfig, platform: str) -> None:
    """If the host has room for all the experts, they are read now. Then one line says how the model will run."""
    if not store.own_bytes:  # other processes hold them all
        return
    if not store.reads_from_disk:
        for numbers in progress(store.own_numbers(), "Loading experts", unit="layer", delay=2):
            store.apply(numbers[None], lambda pool, places: None)
    rate = 1 / _seconds_for_a_token(store, config)
    store.hits = store.misses = store.bytes_read = 0
    layers = f"{len(residence.offloaded_layers)} of {len(config.sparse_layers)} layers"
    experts = f"the experts of {layers} ({in_words(store.own_bytes)})"
    where = "are in the host's memory"
    if store.reads_from_disk:
        where = f"are read from disk, and {in_words(store.budget)} of the most used stay in memory"
    cores = "" if platform == "cpu" else ", and run on its CPU"
    if jax.process_index() == 0:
        speed = f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
        print(f"moejax: {experts} {where}{cores}; they allow about {speed} tokens a second", file=sys.stderr)
