"""Whole sequences in one pass, which also works inside a user's `jit` or `grad`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32, Int32

from moejax.decoder import Decoder
from moejax.decoder.forward import LayerOutput
from moejax.decoder.inputs import as_array, checked_segments, is_traced
from moejax.decoder.losses import log_probabilities
from moejax.decoder.programs import call_program
from moejax.errors import MoejaxError
from moejax.inference.reply import Reply
from moejax.inference.runner import SMALLEST_CHUNK, Runner, bucket
from moejax.inference.step import Row, Step
from moejax.inference.trace import LoadTokenizer, Spelling, Trace, stack_layers
from moejax.kernels import NO_EXPERT
from moejax.kernels.memory import require_memory
from moejax.kernels.shapes import require_shape
from moejax.media.layout import Media
from moejax.nn.batch import Batch
from moejax.nn.context import Recorders
from moejax.nn.points import BY_CHOICE, Places, width_of
from moejax.nn.tree import has_custom_code
from moejax.parallel.job import watched
from moejax.quant.packed import aligned_empty
from moejax.roles import Shape


def _checked(runner: Runner, ids: Any, segments: Any, media: Media | None) -> tuple[Batch, Shape]:
    """Padding may hold any id. Of traced ids only the shape and type can be checked."""
    if media and segments is not None:
        raise MoejaxError("a prompt with images, video or sound is one sequence, and takes no segments")
    ids = as_array(ids, "the input")
    if ids.ndim not in (1, 2) or not ids.size or ids.dtype.kind not in "iu":
        runner.check_ids(np.zeros(ids.shape, ids.dtype), "the input")  # which names the fault, even under jit
    rows = ids.reshape(-1, ids.shape[-1])
    segments = None if segments is None else checked_segments(segments, ids.shape)
    if is_traced((rows, segments)):
        runner.check_ids(np.zeros(rows.shape[1], int), "the input")
    else:
        for row in rows if segments is None else rows * (segments != 0):
            runner.check_ids(row, "the input")
    return Batch.of(rows.astype(np.int32), segments=segments), ids.shape


def _padded_to_a_bucket(batch: Batch) -> Batch:
    """Pads the rows to a power of two up to 512, and beyond that to one of four lengths for each doubling."""
    count = batch.ids.shape[1]
    size = bucket(count, SMALLEST_CHUNK)
    spare = size - count if size <= 512 else -count % (size // 8)
    ids, segments = jax.tree.map(lambda array: np.pad(array, ((0, 0), (0, spare))), (batch.ids, batch.segments))
    return batch._replace(ids=ids, segments=segments)


def _run(
    runner: Runner, batch: Batch, media: Media | None, places: Places = (), depth: int | None = None
) -> tuple[LayerOutput, Batch]:
    """The user's own code sees the very shape that was given. Otherwise padding costs less than compiling would."""
    model, features = runner.placed, media and media.features(0, batch.ids.size)
    if not (model.edits or runner.is_traced or is_traced(batch) or has_custom_code(model)):
        batch = _padded_to_a_bucket(batch)
        features = features and features.padded(batch.ids.size)
    with watched():
        return model.run(features.added_to(batch) if features else batch, observer=Recorders(places), depth=depth)


def _as_given(runner: Runner, shape: Shape, arrays: Any) -> Any:
    """Restores the given shape from [batch, padded tokens, ...]. Unless traced, the arrays move to the host."""
    if not is_traced(arrays):
        arrays = jax.tree.map(lambda a: a if isinstance(a, np.ndarray) else runner.partition.to_host(a), arrays)
    return jax.tree.map(lambda array: array[:, : shape[-1]].reshape(*shape, *array.shape[2:]), arrays)


def unembed(runner: Runner, hidden: Any) -> Float32[Array, "*tokens vocabulary"]:
    hidden, config = as_array(hidden, "the residual", "numbers"), runner.model.config
    require_shape("the residual", hidden, (*hidden.shape[:-1], config._residual_width))
    if is_traced((hidden, head := runner.model.without_layers())):
        return head.logits(jnp.asarray(hidden, jnp.float32))
    shape = (math.prod(hidden.shape[:-1]), config.vocabulary_size)
    _require_room_for_logits(runner, shape[0])
    logits, filled = aligned_empty(shape, np.float32), 0
    for block, _ in runner.logits(hidden.reshape(-1, config._residual_width).astype(np.float32)):
        logits[filled : filled + len(block)] = block
        filled += len(block)
    with jax.default_device(runner.device):  # and not committed to it, so that a mesh can take them
        return jax.device_put(logits.reshape(*hidden.shape[:-1], shape[1]))


def _require_room_for_logits(runner: Runner, tokens: int) -> None:
    size = 4 * tokens * runner.model.config.vocabulary_size
    require_memory(runner.device, size, f"the array of logits for {tokens:,} tokens", "pass fewer")


def logits(runner: Runner, ids: Any, segments: Any, media: Media | None) -> Float32[Array, "*batch tokens vocabulary"]:
    batch, shape = _checked(runner, ids, segments, media)
    if not (runner.is_traced or is_traced(batch)):
        _require_room_for_logits(runner, batch.ids.size)
    return unembed(runner, _as_given(runner, shape, _run(runner, batch, media)[0].x))


def _logprobs(head: Decoder, batch: Batch, hidden: Array) -> Float32[Array, "batch tokens"]:
    next_ids = jnp.roll(batch.padding_last(batch.ids), -1, axis=1)
    of_next = log_probabilities(head, batch.padding_last(hidden), next_ids)
    logprobs = batch.as_given(jnp.roll(of_next, 1, axis=1))
    return jnp.where(batch.mask & (batch.positions > 0), logprobs, 0)


def _tokens(_: None, batch: Batch) -> tuple[Array, Array, Array]:
    return batch.ids, batch.mask, batch.modality


class _Pass(NamedTuple):
    """The result of a pass through the first `depth` layers."""

    batch: Batch
    shape: Shape  # in which the tokens were given
    hidden: Any  # what the last of them gave
    observations: Sequence[dict[str, Any]]  # by layer
    depth: int


def _assembled(
    runner: Runner, passed: _Pass, places: Places, media: Media | None, load_tokenizer: LoadTokenizer
) -> Trace:
    config, batch, length = runner.model.config, passed.batch, passed.shape[-1]
    layers = dict(enumerate(passed.observations)) | {passed.depth: {"residual": passed.hidden}}
    recorded: dict[str, dict[int, Any]] = {}
    for point, layer in places:
        recorded.setdefault(point, {})[layer] = layers[layer].get(point)  # a swapped module may not reach it
    with watched():
        tokens, logprobs = call_program(_tokens, None, batch), None
        if passed.depth == config.layer_count:
            logprobs = call_program(_logprobs, runner.placed.without_layers(), batch, passed.hidden)
    (ids, mask, modality), logprobs, recorded = _as_given(runner, passed.shape, (tokens, logprobs, recorded))
    if "attention" in recorded:
        recorded["attention"] = jax.tree.map(lambda patterns: patterns[..., :length], recorded["attention"])
    if media:
        modality = media.modality_of(0, length).reshape(passed.shape)
    return Trace(
        ids, mask, modality, logprobs, recorded, config, media.gallery if media else None, Spelling(load_tokenizer)
    )


def require_room_for_trace(runner: Runner, shape: Shape, places: Places) -> None:
    size = 12 * math.prod(shape) * sum(width_of(runner.model.config, point, shape[-1]) for point, _ in places)
    require_memory(runner.device, size, "the trace", "pass fewer tokens, or record fewer points or layers")


def trace(
    runner: Runner,
    ids: Any,
    segments: Any,
    media: Media | None,
    places: Places,
    load_tokenizer: LoadTokenizer,
    depth: int | None = None,
) -> Trace:
    """Traces a pass through all layers, or through the first `depth`."""
    batch, shape = _checked(runner, ids, segments, media)
    if not (runner.is_traced or is_traced(batch)):
        require_room_for_trace(runner, shape, places)
    output, batch = _run(runner, batch, media, places, depth)
    passed = _Pass(batch, shape, output.x, output.observations, depth or runner.model.config.layer_count)
    return _assembled(runner, passed, places, media, load_tokenizer)


def recorded_row(runner: Runner, step: Step, index: int, row: Row, places: Places) -> Any:
    """Extracts what a step recorded for one row, cut to that row's own number of experts."""
    model, tokens = runner.model, (index, slice(len(row.ids)))
    counts = dict(zip(model.config.sparse_layers, model.routing.counts(model.config), strict=True))

    def own(layer: int, point: str, array: Array) -> np.ndarray:
        top_k = (row.experts_per_token or counts[layer]) if point in BY_CHOICE else None
        return np.asarray(array)[tokens][:, :top_k].copy()

    wanted = set(places)
    layers = [
        {point: own(layer, point, array) for point, array in found.items() if (point, layer) in wanted}
        for layer, found in enumerate(step.observations)
    ]
    return np.asarray(step.hidden)[tokens].copy(), layers


def recorded_experts(reply: Reply) -> Int32[np.ndarray, "sparse_layers tokens k"]:
    """The experts chosen for every token that was fed, without the work of building a trace."""
    pieces = [[layer["expert_ids"] for layer in layers if "expert_ids" in layer] for _, layers in reply.recorded]
    return stack_layers([np.concatenate(of_layer) for of_layer in zip(*pieces, strict=True)], NO_EXPERT)


def trace_of_reply(runner: Runner, reply: Reply, load_tokenizer: LoadTokenizer) -> Trace:
    """The trace of a reply's prompt and of all its tokens but the last."""
    ids: Any = np.array([reply.request.prompt + reply.token_ids[:-1]], np.int32)
    hidden, layers = jax.tree.map(lambda *pieces: np.concatenate(pieces)[None, : ids.size], *reply.recorded)
    batch = _padded_to_a_bucket(Batch.of(ids))
    hidden = np.pad(hidden, ((0, 0), (0, batch.ids.size - ids.size), (0, 0)))
    passed = _Pass(batch, (ids.size,), hidden, layers, runner.model.config.layer_count)
    return _assembled(runner, passed, reply.request.record, reply.request.media, load_tokenizer)
