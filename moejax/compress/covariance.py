"""The covariance of each matrix's inputs over a text, made safe to rely on for other texts."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Float32, Int32

from moejax.compress.walk import INTO_MIXER, OUT_OF_MIXER, Walk, through_layer
from moejax.jax_settings import numpy_rules
from moejax.model.activations import recording
from moejax.model.decoder import begin
from moejax.model.ends import Ends
from moejax.model.inputs import Tokens
from moejax.model.parts import Hidden, Setup, Weights
from moejax.model.trip import Trip
from moejax.quant.compensate import Feedback, feedback_for

Covariance = Float32[Array, "columns columns"]
_CHUNKS_TOGETHER, _TILE = 4, 512
_LAYER_COUNTS_AS = 512  # tokens, beside an expert's own
_LAYER_SAMPLE = 1024  # tokens that stand for the layer, where they must go through each expert
# Added to each variance, as a share of itself plus the mean. GPTQ's usual 0.01 overfits the text.
_MIXER_DAMPING, _DAMPING = 0.1, 0.2
_OBSERVER = recording(("mixer_in", "mixer_hidden", "mlp_in", "expert_ids", "expert_weights"))


class Shared(NamedTuple):
    """By the matrices that take the same input."""

    roles: Sequence[str]
    expert: int  # 0 for a plain matrix
    feedback: Feedback


def _gram(x: Float[Array, "*tokens columns"]) -> Covariance:
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return rows.T @ rows


def _normalised(covariance: Covariance) -> Covariance:
    mean = jnp.diag(covariance).mean()
    return covariance / jnp.where(mean > 0, mean, 1)


@jax.jit
@numpy_rules()
def _steadied(own: Covariance, layer: Covariance, share: float, damping: float, tokens: int) -> Covariance:
    """`share` is the weight of `own`. With few tokens for each column, correlations are mostly chance."""
    mixed = share * _normalised(own) + (1 - share) * _normalised(layer)
    return mixed + jnp.diag((damping + len(own) / (4 * tokens)) * (jnp.diag(mixed) + 1))


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _observed(setup: Setup, weights: Weights, x: Hidden, trip: Trip) -> tuple[Hidden, dict[str, Array], Any]:
    """The next layer's input, sums over the tokens, and what the experts need of each token."""
    passed = through_layer(setup, weights, x, trip, _OBSERVER)
    (seen,) = passed.observations
    sums = {point: _gram(seen[point]) for point in ("mixer_in", "mixer_hidden", "mlp_in")}
    return passed.x, sums, {point: lax.collapse(seen[point], 0, 2) for point in seen if not point.startswith("mixer")}


@partial(jax.jit, static_argnames="with_inputs")
@numpy_rules()
def _moments(
    x: Float[Array, "tokens hidden"],
    gate: Float[Array, "width hidden"],
    up: Float[Array, "width hidden"],
    picks: Int32[Array, "tiles tile"],
    factors: Float32[Array, "tiles tile"],
    count: Int32[Array, ""],
    with_inputs: bool,
) -> tuple[Covariance, ...]:
    """Of what one feed-forward part makes of some tokens before its last matrix, and of the tokens themselves."""
    both = jnp.concatenate([gate, up], dtype=jnp.float32).T

    def add_tile(tile: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        rows = x[picks[tile]].astype(jnp.float32)
        gates, ups = jnp.split(rows @ both, 2, axis=1)
        terms = zip(sums, (jax.nn.silu(gates) * ups, rows), strict=False)
        return tuple(total + _gram(each * factors[tile][:, None]) for total, each in terms)

    sides = gate.shape if with_inputs else gate.shape[:1]
    return lax.fori_loop(0, count, add_tile, tuple(jnp.zeros((side, side), jnp.float32) for side in sides))


def _moments_of(x: Array, gate: Any, up: Any, picks: np.ndarray, factors: Any, with_inputs: bool = False) -> Any:
    """Padded to all the tokens, so that one program serves every expert."""
    room = -(-len(x) // _TILE), _TILE
    padded = np.zeros(room, np.int32), np.zeros(room, np.float32)
    padded[0].flat[: len(picks)], padded[1].flat[: len(picks)] = picks, factors
    return _moments(x, gate, up, *padded, np.int32(-(-len(picks) // _TILE)), with_inputs=with_inputs)


def _plain(roles: Sequence[str], covariance: Covariance, damping: float, tokens: int) -> Shared:
    return Shared(roles, 0, feedback_for(_steadied(covariance, covariance, 1.0, damping, tokens)))


def _of_experts(floats: Mapping[str, Any], seen: dict[str, Any], layer: Covariance) -> Iterator[Shared]:
    """A token counts as its routing weight squared. Experts share no hidden basis, so each sees the layer's sample."""
    x, ids, weights = seen["mlp_in"], np.asarray(seen["expert_ids"]), np.asarray(seen["expert_weights"], float)
    sample = np.random.default_rng(0).permutation(len(x))[:_LAYER_SAMPLE]
    for expert, (gate, up) in enumerate(zip(floats["gate"], floats["up"], strict=True)):
        picks, factors = np.nonzero(ids == expert)[0], weights[ids == expert]
        effective = float(np.square(factors).sum() ** 2 / (np.sum(factors**4) or 1))
        steadying = effective / (effective + _LAYER_COUNTS_AS), _DAMPING, len(x)
        hidden, inputs = _moments_of(x, gate, up, picks, factors, with_inputs=True)
        yield Shared(("gate", "up"), expert, feedback_for(_steadied(inputs, layer, *steadying)))
        (hidden_of_sample,) = _moments_of(x, gate, up, sample, 1)
        yield Shared(("down",), expert, feedback_for(_steadied(hidden, hidden_of_sample, *steadying)))


def _of_layer(floats: Mapping[str, Any], sums: dict[str, Covariance], seen: dict[str, Any]) -> Iterator[Shared]:
    x, sparse = seen["mlp_in"], "router" in floats
    yield _plain(INTO_MIXER, sums["mixer_in"], _MIXER_DAMPING, len(x))
    yield _plain(OUT_OF_MIXER, sums["mixer_hidden"], _MIXER_DAMPING, len(x))
    gate, up, down = ("shared_gate", "shared_up", "shared_down") if sparse else ("gate", "up", "down")
    if gate in floats:
        yield _plain((gate, up), sums["mlp_in"], _DAMPING, len(x))
        (hidden,) = _moments_of(x, floats[gate], floats[up], np.arange(len(x)), 1)
        yield _plain((down,), hidden, _DAMPING, len(x))
    if sparse:
        yield from _of_experts(floats, seen, sums["mlp_in"])


def _batches(walk: Walk) -> list[slice]:
    return [slice(start, start + _CHUNKS_TOGETHER) for start in range(0, len(walk.chunks), _CHUNKS_TOGETHER)]


def embedded(walk: Walk) -> Float32[np.ndarray, "chunks tokens hidden"]:
    ends = Ends(walk.setup, walk.placed(walk.read(None)))
    return np.concatenate([begin(ends, Tokens(walk.chunks[batch]))[0] for batch in _batches(walk)])  # type: ignore[arg-type]


def pass_layer(
    walk: Walk, layer: int | None, floats: Mapping[str, Any], hidden: Float32[np.ndarray, "chunks tokens hidden"]
) -> Iterator[Shared]:
    """Moves `hidden` on, in place. Each covariance is built only when it is asked for. Layer None is the head."""
    weights = walk.placed(floats)
    if layer is None:
        norm = Ends(walk.setup, weights).norm
        total = reduce(jnp.add, (_gram(norm(jnp.asarray(hidden[batch]))) for batch in _batches(walk)))
        return iter([_plain((walk.head,), total, _DAMPING, walk.chunks.size)])
    sums, seen = None, []
    for batch in _batches(walk):
        ids = walk.chunks[batch]
        starts = np.zeros(len(ids), np.int32)
        trip = Trip.of(walk.setup.config, *walk.partition.replicate((ids, starts, starts + ids.shape[1])))
        hidden[batch], fresh, by_token = _observed(walk.setup, weights, hidden[batch], trip)
        sums = fresh if sums is None else jax.tree.map(jnp.add, sums, fresh)
        seen.append(by_token)
    walk.require_finite(hidden, layer)
    return _of_layer(floats, sums, jax.tree.map(lambda *parts: jnp.concatenate(parts), *seen))  # type: ignore[arg-type]
