"""The covariance of each matrix's inputs over a text, made safe to rely on for other texts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Float32, Int32

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.tensors.table import left_on_disk
from moejax.compress.on_load import read_as
from moejax.decoder import Decoder
from moejax.decoder.building import build, runtime_for
from moejax.decoder.forward import HookedLayer
from moejax.decoder.programs import call_program
from moejax.errors import MoejaxError
from moejax.jax_settings import numpy_rules
from moejax.kernels import Gating
from moejax.kernels.experts.gating import SWIGLU
from moejax.kernels.formulas import XLA
from moejax.models.family import family_of
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden
from moejax.nn.config import ModelConfig
from moejax.nn.context import NO_OBSERVER, Observer
from moejax.nn.points import noted_inputs
from moejax.nn.rope import Rotation
from moejax.nn.tree import with_values
from moejax.parallel import Partition
from moejax.quant import FORMATS
from moejax.quant.compensate import Feedback, feedback_for
from moejax.roles import MIXER_INPUTS, MIXER_OUTPUTS, TABLE

# Taking some text through a checkpoint, with only one layer's weights in memory at a time.


@dataclass(frozen=True)
class CalibrationPass:
    checkpoint: Checkpoint
    chunks: Int32[np.ndarray, "chunks tokens"]
    partition: Partition
    dtype: DTypeLike

    @cached_property
    def model(self) -> Decoder:
        """The model's modules, without weights."""
        config = self.checkpoint.config
        return build(family_of(config).model, runtime_for(config, {}, self.partition, self.dtype), {})

    @property
    def head(self) -> str:
        return "embedding" if self.checkpoint.config.tied_embeddings else "head"

    def read(self, layer: int | None, dtype: str | None = None) -> dict[str, Any]:
        """Reads a layer's weights to the host as floats, by role. Matrices are converted to `dtype` if it is given."""
        types = self.checkpoint.outline.types
        return {
            role: left_on_disk(tensor)
            if role == TABLE
            else read_as(tensor, dtype or ("BF16" if types[at, role] in FORMATS else types[at, role]), None)
            for (at, role), tensor in self.checkpoint.tensors.items()
            if at == layer
        }

    def part(self, layer: int | None, floats: Mapping[str, Any], observer: Observer = NO_OBSERVER) -> tuple[Any, Any]:
        """A `HookedLayer` with these weights, or for None the model without its layers; and the weights, placed."""
        weights = {role: self.partition.kernels.place(weight) for role, weight in floats.items()}
        if layer is None:
            return with_values(self.model.without_layers(), weights, {}), weights
        hooked = self.model.hooked_layers(observer)[layer]
        return replace(hooked, layer=with_values(hooked.layer, weights, {})), weights

    def require_finite(self, array: Array | np.ndarray, layer: int | None) -> None:
        if not np.isfinite(np.asarray(array)).all():
            where = "outside the layers" if layer is None else f"in layer {layer}"
            raise MoejaxError(f"{self.checkpoint.path} overflows {where}; its weights may be damaged")


Covariance = Float32[Array, "columns columns"]
_CHUNKS_TOGETHER, _TILE = 4, 512
_LAYER_COUNTS_AS = 512  # tokens, beside an expert's own
_LAYER_SAMPLE = 1024  # tokens that stand for the layer, where they must go through each expert
# Added to each variance, as a share of itself plus the mean. GPTQ's usual 0.01 overfits the text.
_MIXER_DAMPING, _DAMPING = 0.1, 0.2
_OBSERVER = Observer(lambda activations, batch: activations)  # `_observed` keeps only what is needed
_MLP_INPUTS = ("gate", "up", "shared_gate", "shared_up")
Sums = dict[tuple[str, ...], Covariance]  # by the roles that take an input


class Shared(NamedTuple):
    """The error feedback that matrices with the same input share."""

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
    """Blends in the layer's covariance, with weight `1 - share`, and damps it: more so if there are few tokens."""
    mixed = share * _normalised(own) + (1 - share) * _normalised(layer)
    return mixed + jnp.diag((damping + len(own) / (4 * tokens)) * (jnp.diag(mixed) + 1))


def _observed(layer: HookedLayer, x: Hidden, batch: Batch) -> tuple[Hidden, Sums, Any]:
    """The next layer's input, sums over the tokens, and what the experts need of each token."""
    output = layer(x, None, batch)
    (activations,) = output.observations
    points = {MIXER_INPUTS: "mixer_in", MIXER_OUTPUTS: "mixer_hidden", _MLP_INPUTS: "mlp_in"}
    inputs = {roles: activations[point] for roles, point in points.items()} | noted_inputs(activations)
    by_token = {
        point: activations[point] for point in ("mlp_in", "expert_ids", "expert_weights") if point in activations
    }
    return output.x, jax.tree.map(_gram, inputs), jax.tree.map(lambda array: lax.collapse(array, 0, 2), by_token)


def _with_rotation(rotary_emb: Any, batch: Batch) -> Batch:
    return batch._replace(rotation=Rotation(*rotary_emb(batch.positions)))


@partial(jax.jit, static_argnames="with_inputs")
@numpy_rules()
def _moments(
    x: Float[Array, "tokens hidden"],
    gate: Float[Array, "width hidden"],
    up: Float[Array, "width hidden"],
    picks: Int32[Array, "tiles tile"],
    factors: Float32[Array, "tiles tile"],
    count: Int32[Array, ""],
    gating: Gating,
    with_inputs: bool,
) -> tuple[Covariance, ...]:
    """The Gram matrix of a feed-forward block's hidden activations, and if asked that of its inputs."""
    both = jnp.concatenate([gate, up], dtype=jnp.float32).T

    def add_tile(tile: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        rows = x[picks[tile]].astype(jnp.float32)
        gates, ups = jnp.split(rows @ both, 2, axis=1)
        terms = zip(sums, (gating.hidden(XLA, gates, ups, jnp.zeros(len(rows), jnp.int32)), rows), strict=False)
        return tuple(total + _gram(each * factors[tile][:, None]) for total, each in terms)

    sides = gate.shape if with_inputs else gate.shape[:1]
    return lax.fori_loop(0, count, add_tile, tuple(jnp.zeros((side, side), jnp.float32) for side in sides))


def _moments_of(
    x: Array, gate: Any, up: Any, picks: np.ndarray, factors: Any, gating: Gating, with_inputs: bool = False
) -> Any:
    """Calls `_moments` with the picks padded to the number of tokens, so that one program serves every expert."""
    room = -(-len(x) // _TILE), _TILE
    padded = np.zeros(room, np.int32), np.zeros(room, np.float32)
    padded[0].flat[: len(picks)], padded[1].flat[: len(picks)] = picks, factors
    return _moments(x, gate, up, *padded, np.int32(-(-len(picks) // _TILE)), gating, with_inputs=with_inputs)


def _plain(roles: Sequence[str], covariance: Covariance, damping: float, tokens: int) -> Shared:
    return Shared(roles, 0, feedback_for(_steadied(covariance, covariance, 1.0, damping, tokens)))


def _gating(config: ModelConfig, floats: Mapping[str, Any], expert: int) -> Gating:
    """One expert's gating, with its biases cut out as if it were the only expert."""
    biases = tuple(floats[role][expert : expert + 1] for role in ("gate_bias", "up_bias") if role in floats)
    return Gating(biases, (config.swiglu.limit, config.swiglu.alpha) if config.swiglu else None)


def _of_experts(
    config: ModelConfig, floats: Mapping[str, Any], activations: dict[str, Any], layer: Covariance
) -> Iterator[Shared]:
    """A token counts as its routing weight squared. Experts share no hidden basis, so each sees the layer's sample."""
    x, ids, weights = (
        activations["mlp_in"],
        np.asarray(activations["expert_ids"]),
        np.asarray(activations["expert_weights"], float),
    )
    sample = np.random.default_rng(0).permutation(len(x))[:_LAYER_SAMPLE]
    for expert, (gate, up) in enumerate(zip(floats["gate"], floats["up"], strict=True)):
        picks, factors = np.nonzero(ids == expert)[0], weights[ids == expert]
        effective = float(np.square(factors).sum() ** 2 / (np.sum(factors**4) or 1))
        steadying = effective / (effective + _LAYER_COUNTS_AS), _DAMPING, len(x)
        gating = _gating(config, floats, expert)
        hidden, inputs = _moments_of(x, gate, up, picks, factors, gating, with_inputs=True)
        yield Shared(("gate", "up"), expert, feedback_for(_steadied(inputs, layer, *steadying)))
        (hidden_of_sample,) = _moments_of(x, gate, up, sample, 1, gating)
        yield Shared(("down",), expert, feedback_for(_steadied(hidden, hidden_of_sample, *steadying)))


def _of_layer(
    config: ModelConfig, floats: Mapping[str, Any], sums: Sums, activations: dict[str, Any]
) -> Iterator[Shared]:
    x, sparse = activations["mlp_in"], "router" in floats
    of_mlp = sums.pop(_MLP_INPUTS)
    yield from (_plain(roles, covariance, _MIXER_DAMPING, len(x)) for roles, covariance in sums.items())
    gate, up, down = ("shared_gate", "shared_up", "shared_down") if sparse else ("gate", "up", "down")
    if gate in floats:
        yield _plain((gate, up), of_mlp, _DAMPING, len(x))
        (hidden,) = _moments_of(x, floats[gate], floats[up], np.arange(len(x)), 1, SWIGLU)
        yield _plain((down,), hidden, _DAMPING, len(x))
    if sparse:
        yield from _of_experts(config, floats, activations, of_mlp)


def _batches(text_pass: CalibrationPass) -> list[slice]:
    return [slice(start, start + _CHUNKS_TOGETHER) for start in range(0, len(text_pass.chunks), _CHUNKS_TOGETHER)]


def embedded(text_pass: CalibrationPass) -> Float32[np.ndarray, "chunks tokens hidden"]:
    model, _ = text_pass.part(None, text_pass.read(None))
    return np.concatenate(
        [call_program(type(model).start, model, Batch.of(text_pass.chunks[rows]))[0] for rows in _batches(text_pass)]
    )


def pass_layer(
    text_pass: CalibrationPass,
    layer: int | None,
    floats: Mapping[str, Any],
    hidden: Float32[np.ndarray, "chunks tokens hidden"],
) -> Iterator[Shared]:
    """Moves `hidden` on, in place. Each covariance is built only when it is asked for. Layer None is the head."""
    part, _ = text_pass.part(layer, floats, _OBSERVER)
    if layer is None:
        total = reduce(jnp.add, (_gram(part.norm(jnp.asarray(hidden[rows]))) for rows in _batches(text_pass)))
        return iter([_plain((text_pass.head,), total, _DAMPING, text_pass.chunks.size)])
    sums, activations = None, []
    for rows in _batches(text_pass):
        batch = call_program(_with_rotation, text_pass.model.rotary_emb, Batch.of(text_pass.chunks[rows]))
        hidden[rows], fresh, by_token = call_program(_observed, part, hidden[rows], batch)
        sums = fresh if sums is None else jax.tree.map(jnp.add, sums, fresh)
        activations.append(by_token)
    text_pass.require_finite(hidden, layer)
    assert sums is not None
    joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *activations)
    return _of_layer(text_pass.checkpoint.config, floats, sums, joined)
