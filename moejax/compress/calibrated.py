"""Writing a GGUF file a layer at a time, with each matrix's errors compensated for the inputs that it sees."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moejax.checkpoints.live import in_memory
from moejax.compress.covariance import Shared, embedded, pass_layer
from moejax.compress.queue import Job
from moejax.compress.report import QuantizeReport
from moejax.compress.resuming import Progress, State
from moejax.compress.to_gguf import GGUFWriting
from moejax.compress.walk import Walk
from moejax.model.weights import WeightName
from moejax.quant.compensate import COMPENSATED_TYPES


def _jobs(
    writing: GGUFWriting, layer: int | None, floats: Mapping[str, Any], inputs: Iterable[Shared]
) -> Iterator[tuple[WeightName, Job]]:
    """Expert by expert, so that few covariances exist at once. The rest is written as without calibration."""
    tensors, types, rest = writing.checkpoint.tensors, writing.recipe.types, dict.fromkeys(floats)
    for roles, expert, feedback in inputs:
        for name in ((layer, role) for role in roles if role in floats):
            if types[name] in COMPENSATED_TYPES and types[name] != tensors[name].type_name:
                rest.pop(name[1], None)
                job = writing.job(name, in_memory(tensors[name].name, floats[name[1]]))
                yield name, job._replace(only=expert, feedback=feedback)
    yield from (((layer, role), writing.job((layer, role))) for role in rest)


def write_compensated(writing: GGUFWriting, walk: Walk, progress: Progress) -> QuantizeReport:
    """Each layer is given the float model's activations."""

    state = progress.load(writing.output.paths) or State(0, embedded(walk), writing.sums)
    writing.sums = state.sums

    def write_layer(layer: int | None) -> None:
        floats = walk.read(layer)
        writing.run(_jobs(writing, layer, floats, pass_layer(walk, layer, floats, state.hidden)))

    written = [(layer, role) for layer, role in walk.checkpoint.tensors if layer is not None and layer < state.layers]
    with writing.opened(progress.parts, done=written):
        for layer in range(state.layers, walk.checkpoint.config.layer_count):
            write_layer(layer)
            progress.save(State(layer + 1, state.hidden, writing.sums))
        write_layer(None)
    return writing.report(written=True)
