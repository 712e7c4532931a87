"""What a model's summary says beside its modules: where it runs, and what has been done to it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from moejax.nn.points import checked_layers
from moejax.nn.summary import Weight, in_runs, short_count, short_size
from moejax.roles import TABLE

if TYPE_CHECKING:
    from moejax.decoder.decoder import Decoder


def _range_of(counts: Sequence[int]) -> str:
    return f"{min(counts)} to {max(counts)}" if len(set(counts)) > 1 else str(counts[0])


def experts_in_use(model: "Decoder") -> str:
    config = model.config
    return f"{_range_of(model.routing.counts(config))} of {_range_of(config.expert_counts or [config.expert_count])}"


def _active_parameters(model: "Decoder", weights: Mapping[str, Weight]) -> int:
    """Counts the parameters that one token uses. As in models' names, that includes the whole embedding table."""
    top_ks, count = dict(zip(model.config.sparse_layers, model.routing.counts(model.config), strict=True)), 0
    for (layer, role), shape in model.weight_shapes().items():
        if role == TABLE:
            count -= shape[0] * shape[1]
        if len(shape) == 3:
            count -= (shape[0] - top_ks[layer or 0]) * shape[1] * shape[2]
    return count + sum(weight.parameters for weight in weights.values())


def _devices(model: "Decoder") -> str:
    runtime = model.runtime
    where = runtime.partition.device.device_kind
    if mesh := getattr(runtime.partition, "mesh", None):
        where = f"{mesh.size} x {where}, as {', '.join(f'{axis}={size}' for axis, size in mesh.shape.items())}"
    return f"{where}; the {runtime.kernels.backend} backend, with {runtime.dtype.name} activations"


def facts_of(model: "Decoder", weights: Mapping[str, Weight]) -> Iterator[tuple[str, str]]:
    config, routing = model.config, model.routing
    yield "family", config.family
    if config.sparse_layers:
        active = short_count(_active_parameters(model, weights))
        yield "experts", f"{experts_in_use(model)} for each token, which meets {active} parameters"
    yield "runs on", _devices(model)
    if size := sum(weight.bytes for weight in weights.values() if weight.is_offloaded):
        kinds = {"n-grams" if weight.role == TABLE else "experts" for weight in weights.values() if weight.is_offloaded}
        yield "offloaded", f"{short_size(size)} of {' and '.join(sorted(kinds))}"
    if ranks := [weight.rank for weight in weights.values() if weight.rank]:
        count = sum(weight.adapter_parameters for weight in weights.values())
        yield "adapter", f"LoRA of rank {_range_of(ranks)} on {len(ranks):,} weights, with {count:,} more parameters"
    changes = {"steered": routing.steering, "replayed": routing.replay}
    if made := [name for name, change in changes.items() if change is not None]:
        yield "routing", " and ".join(made)
    for edit in model.edits:
        layers = checked_layers(config, edit.point, edit.layers)
        yield "edit", f"{edit.point} in layer{'s' * (len(layers) != 1)} {in_runs(layers)}"
