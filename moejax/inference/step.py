"""The one step that prefill, decoding and scoring all take: some rows of tokens, each at its place in a sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float32, Int32

from moejax.decoder import Decoder
from moejax.decoder.forward import HookedLayer, run_layers
from moejax.decoder.programs import Program, compile_program
from moejax.decoder.routing_hooks import InvalidId
from moejax.kernels import DeltaInputs, DeltaState
from moejax.media.layout import Media, MediaFeatures
from moejax.nn.batch import Batch
from moejax.nn.cache import LayerState
from moejax.parallel.partition import CacheIndex
from moejax.quant.packed import needs_the_host

SAMPLED = -1  # an id that stands for the slot's latest token, which need not have left the device
_FIELDS = 5  # of a row's line in the table, before its ids
# Between two programs a CPU changes threads, which for every layer would cost a tenth of a small model's decoding.
_LAYERS_DECODED_TOGETHER = 12

States = tuple[LayerState, ...]
Table = Int32[np.ndarray, "rows fields_and_tokens"]  # a `Batch` as one array, since each costs a transfer


class Row(NamedTuple):
    slot: int
    start: int
    ids: Sequence[int] | Int32[np.ndarray, " tokens"]
    experts_per_token: int = 0  # 0 is the routing's own
    shift: float = 0  # of its text's position ids from their indices, which images and video bring about
    media: MediaFeatures | None = None  # if it is not all text


def row_at(slot: int, start: int, ids: Any, experts_per_token: int = 0, media: Media | None = None) -> Row:
    """`media` are those of the sequence's prompt. Whatever of them this row needs is encoded now."""
    row = Row(slot, start, ids, experts_per_token)
    return row._replace(shift=media.shift_at(start), media=media.features(start, start + len(ids))) if media else row


def as_table(rows: Sequence[Row], height: int, tokens: int) -> Table:
    """Packs the rows into one array, padded to `height` rows of `tokens` ids."""
    table = np.zeros((height, _FIELDS + tokens), np.int32)
    for line, row in zip(table, rows, strict=False):
        fields: Any = row.slot, row.start, len(row.ids), row.experts_per_token, np.float32(row.shift).view(np.int32)
        line[: _FIELDS + len(row.ids)] = *fields, *row.ids
    return table


class StepInputs(NamedTuple):
    table: Table
    pages: Int32[np.ndarray, "rows pages"]
    latest: Int32[Array, " slots"]  # the tokens that `SAMPLED` stands for
    media: MediaFeatures | None = None


def _as_batch(inputs: Any) -> Batch:
    """Undoes `as_table`, on the device."""
    table, pages, latest, media = inputs
    slots, starts, lengths, top_k, shifts = table[:, :_FIELDS].T
    ids = jnp.where(table[:, _FIELDS:] == SAMPLED, latest[slots, None], table[:, _FIELDS:])
    indices = starts[:, None] + jnp.arange(ids.shape[1])
    position_ids = indices.astype(jnp.float32) + shifts.view(jnp.float32)[:, None]
    batch = Batch(ids, starts, starts + lengths, slots, pages, top_k, position_ids=position_ids)
    return media.added_to(batch) if media else batch


def replayed(mixer: Any, state: DeltaState, inputs: DeltaInputs, table: Array) -> DeltaState:
    """After a step with drafts, a recurrent layer's state takes the tokens that are kept. No product runs again."""
    slots, starts, lengths = table[:, :3].T
    return mixer._advance(state, inputs, CacheIndex(starts, starts + lengths, slots, None))[1]


def depths_of(rows: Sequence[Row]) -> int:
    """How many levels the rows' media features have (embeddings, then DeepStack's). Each count is compiled apart."""
    return max((len(row.media.features) for row in rows if row.media), default=0)


def joined_media(rows: Sequence[Row], height: int, tokens: int, depths: int, hidden: int) -> MediaFeatures | None:
    if not depths:
        return None
    modality = np.zeros((height, tokens), np.int32)
    features = np.zeros((depths, height, tokens, hidden), np.float32)
    position_ids = np.zeros((3, height, tokens), np.float32)
    for index, row in enumerate(rows):
        position_ids[:, index] = row.start + row.shift + np.arange(tokens)
        if row.media:
            own = row.media.padded(tokens, depths)
            modality[index] = own.modality[0]
            features[:, index] = own.features[:, 0]
            position_ids[:, index] = own.position_ids[:, 0]
    return MediaFeatures._make([modality, features, position_ids])


class Step(NamedTuple):
    """The results of a step. Every process can read all of them but the states."""

    states: States
    hidden: Float32[Array, "rows tokens hidden"]
    logits: Float32[Array, "rows vocabulary"]  # after each row's last token, if asked for; with drafts, after every one
    observations: list[Any]
    invalid_ids: list[InvalidId]


CompiledStep = Sequence[tuple[slice, Program]]  # the programs in turn, each with its layers


@dataclass(frozen=True)
class _LayerGroup:
    """What one program does of a step: some layers, with or without what comes before them all and after."""

    embeds: bool
    unembeds: bool
    has_drafts: bool = False  # then recurrent states stay as they were, until it is known which tokens to keep

    def __call__(self, parts: tuple[Any, Sequence[HookedLayer]], states: States, *operands: Any) -> tuple[Step, Any]:
        """If it embeds, it takes `StepInputs`, and gives the batch too. Otherwise it takes x and that."""
        model, layers = parts
        x, batch = model.start(_as_batch(*operands)) if self.embeds else operands
        output: Any = run_layers(layers, x, states, batch)
        logits: Any = None
        if self.has_drafts:
            kept = (
                new._replace(mixer=old.mixer) if isinstance(old.mixer, DeltaState) else new
                for old, new in zip(states, output.states, strict=True)
            )
            output = output._replace(states=tuple(kept))
        if self.unembeds and self.has_drafts:
            logits = model.logits(lax.collapse(output.x, 0, 2))
        elif self.unembeds:
            last = jnp.maximum(batch.stops - batch.starts - 1, 0)
            logits = model.logits(output.x[jnp.arange(len(x)), last])
        step = Step(output.states, output.x, logits, output.observations, output.invalid_ids)
        return step, batch if self.embeds and not self.unembeds else None


def whole_step(model: Decoder, layers: Sequence[HookedLayer], states: States, inputs: StepInputs) -> Step:
    """The whole step as one function, for tracing."""
    return _LayerGroup(embeds=True, unembeds=True)((model.without_layers(), layers), states, inputs)[0]


def _layer_groups(layers: Sequence[HookedLayer], tokens: int, platform: str) -> list[slice]:
    """The layers of each program. The first program also embeds, and the last also unembeds."""
    count = len(layers)
    if tokens > 1:  # with those two apart, layers of one kind share a program
        no_layers = slice(0)
        return [no_layers, *(slice(layer, layer + 1) for layer in range(count)), no_layers]
    if platform == "cpu":
        return [slice(first, first + _LAYERS_DECODED_TOGETHER) for first in range(0, count, _LAYERS_DECODED_TOGETHER)]
    # An accelerator would outrun its host. But a layer with weights on the host waits for the host anyway, and its
    # program cannot be kept on disk, so those are kept apart, and share theirs.
    waiting = [index for index, layer in enumerate(layers) if needs_the_host(layer.layer)]
    return [slice(*edges) for edges in pairwise(sorted({0, count, *waiting, *(index + 1 for index in waiting)}))]


def run_steps(states: States, steps: Sequence[tuple[CompiledStep, StepInputs]]) -> list[Step]:
    """Runs the steps in order, a layer at a time for all of them, so that each layer's experts are read once.

    The states are donated, and only the last step's may be used.
    """
    done: list[Step] = []
    batches = []
    for stage, (group, _) in enumerate(steps[0][0]):
        own_states = states[group]
        for index, (programs, inputs) in enumerate(steps):
            program = programs[stage][1]
            if stage == 0:
                step, batch = program(own_states, inputs)
                done.append(step)
                batches.append(batch)
            else:
                before = done[index]
                step, _ = program(own_states, before.hidden, batches[index])
                done[index] = step._replace(
                    states=before.states + step.states,
                    observations=before.observations + step.observations,
                    invalid_ids=before.invalid_ids + step.invalid_ids,
                )
            own_states = step.states
    return done


def compile_step(
    model: Decoder,
    layers: Sequence[HookedLayer],
    states: States,
    inputs: StepInputs,
    logits: bool = True,
    has_drafts: bool = False,
) -> CompiledStep:
    """Compiles the step's programs for operands like these."""
    partition, (height, tokens) = model.runtime.partition, inputs.table[:, _FIELDS:].shape
    everywhere, between_layers = partition.replicated, partition.hidden_sharding(height, tokens)
    groups, programs = _layer_groups(layers, tokens, partition.device.platform), []
    operands: Any = (inputs,)
    for index, group in enumerate(groups):
        is_first, is_last = index == 0, index == len(groups) - 1
        function = _LayerGroup(embeds=is_first, unembeds=is_last and logits, has_drafts=has_drafts)
        parts = model.without_layers() if is_first or is_last else None, layers[group]
        of_step = [partition.shardings_of(states[group]), everywhere if is_last else between_layers, *[everywhere] * 3]
        shardings = Step._make(of_step), everywhere
        program = compile_program(
            partition, function, parts, states[group], *operands, shardings=shardings, donated=(0,)
        )
        programs.append((group, program))
        if is_first:
            step, batch = program.results
            operands = step.hidden, batch
    return programs
