"""Writing a GGUF file a layer at a time, with each matrix's errors compensated for the inputs that it sees."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moejax.checkpoints.live import in_memory
from moejax.compress.calibration_pass import CalibrationPass
from moejax.compress.covariance import Shared, embedded, pass_layer
from moejax.compress.queue import Job
from moejax.compress.report import QuantizeReport
from moejax.compress.resuming import Progress, State
from moejax.compress.to_gguf import GGUFWriting
from moejax.quant.compensate import COMPENSATED_TYPES
from moejax.roles import WeightName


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


def write_compensated(writing: GGUFWriting, text_pass: CalibrationPass, progress: Progress) -> QuantizeReport:
    """Each layer is given the float model's activations."""

    state = progress.load(writing.output.paths) or State(0, embedded(text_pass), writing.sums)
    writing.sums = state.sums

    def write_layer(layer: int | None) -> None:
        floats = text_pass.read(layer)
        writing.run(_jobs(writing, layer, floats, pass_layer(text_pass, layer, floats, state.hidden)))

    written = [
        (layer, role) for layer, role in text_pass.checkpoint.tensors if layer is not None and layer < state.layers
    ]
    with writing.opened(progress.parts, done=written):
        for layer in range(state.layers, text_pass.checkpoint.config.layer_count):
            write_layer(layer)
            progress.save(State(layer + 1, state.hidden, writing.sums))
        write_layer(None)
    return writing.report(written=True)
