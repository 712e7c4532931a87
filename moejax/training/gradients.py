"""Backpropagation a layer at a time, so that layers with the same types share a forward and a backward program.

Only each layer's input is kept, and the backward program runs the layer again.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

from moejax.inference.programs import run_program
from moejax.model import Decoder, ModelConfig
from moejax.model.activations import Activations, Observer
from moejax.model.ends import Ends
from moejax.model.losses import RouterSums, divergences, log_probabilities
from moejax.model.parts import Hidden
from moejax.model.stages import Stage
from moejax.model.steering import Stray, refuse_strays
from moejax.model.trip import Trip
from moejax.parallel import Partition
from moejax.training.data import UNSCORED, Batch
from moejax.training.parameters import Own, Parameters, owner, with_own
from moejax.training.settings import Training


class Losses(NamedTuple):
    loss: Float32[Array, ""]
    balance_loss: Float32[Array, ""]
    z_loss: Float32[Array, ""]


@dataclass(frozen=True)
class _SummingRouters:
    config: ModelConfig

    def __call__(self, seen: Activations) -> RouterSums:
        router, experts = self.config.router, self.config.expert_count
        if "expert_ids" not in seen:
            return RouterSums.zeros(experts)
        return RouterSums.of(router, experts, seen["router_logits"], seen["expert_ids"], seen.real)


class _Carry(NamedTuple):
    """From layer to layer, and as gradients, back again."""

    x: Hidden
    sums: RouterSums


def _begin(ends: Ends, own: Own, batch: Batch) -> tuple[_Carry, Trip]:
    config, ends = ends.setup.config, with_own(ends, own)
    ids, _, lengths = map(jnp.asarray, batch)
    trip = Trip.of(config, ids, jnp.zeros_like(lengths), lengths)
    return _Carry(ends.enter(ends.embed(ids)), RouterSums.zeros(config.expert_count)), trip


def _begin_backward(ends: Ends, own: Own, batch: Batch, gradient: _Carry) -> Own:
    return jax.vjp(lambda own: _begin(ends, own, batch)[0], own)[1](gradient)[0]


def _forward(stage: Stage, own: Own, carry: _Carry, trip: Trip) -> tuple[_Carry, list[Stray]]:
    passed = replace(stage, layer=with_own(stage.layer, own)).run(carry.x, None, trip)
    return _Carry(passed.x, _add(carry.sums, *passed.observations)), passed.strays


def _backward(stage: Stage, own: Own, carry: _Carry, trip: Trip, gradient: _Carry) -> tuple[Own, _Carry]:
    return jax.vjp(lambda own, carry: _forward(stage, own, carry, trip)[0], own, carry)[1](gradient)


def _turn_back(
    heads: tuple[Ends, Ends | None],
    own: Own,
    carry: _Carry,
    wanted: tuple[Array, Hidden | None],
    shares: Float32[Array, "3"],
    factors: Float32[Array, "3"],
) -> tuple[tuple[Own, _Carry], Losses]:
    """For each of the losses, `shares` are this batch's part in the step's, and `factors` that in the objective."""
    (student, teacher), (targets, taught) = heads, wanted

    def objective(own: Own, carry: _Carry) -> tuple[Array, Losses]:
        ends = with_own(student, own)
        if teacher is None or taught is None:
            each = -log_probabilities(ends, carry.x, targets)
        else:
            each = divergences(ends, carry.x, teacher, taught)
        losses = shares * jnp.stack([jnp.where(targets == UNSCORED, 0, each).sum(), *carry.sums.losses()])
        return (factors * losses).sum(), Losses(*losses)

    return jax.grad(objective, (0, 1), has_aux=True)(own, carry)


def _add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def _accumulate(partition: Partition, totals: dict[str, Any], name: str, more: Any) -> None:
    if name in totals:
        more = run_program(partition, _add, more, totals[name], shardings=partition.shardings_of(more), donated=(0,))
    totals[name] = more


class _Pass:
    """One model's way forward through a batch."""

    def __init__(self, model: Decoder, parameters: Parameters, shape: tuple[int, ...]) -> None:
        self._partition, self.ends, self.outer = model.setup.partition, model.ends, parameters.get(owner(None), {})
        stages = model.stages(Observer(_SummingRouters(model.config)))
        self.layers = [(owner(at), stage, parameters.get(owner(at), {})) for at, stage in enumerate(stages)]
        self.carried = _Carry._make([self._partition.hidden_sharding(*shape), self._partition.replicated])

    def __call__(self, batch: Batch, keep: Callable[[_Carry], object]) -> tuple[_Carry, Trip]:
        """`keep` is given each layer's input."""
        run = partial(run_program, self._partition, shardings=(self.carried, self._partition.replicated))
        carry, trip = run(_begin, self.ends, self.outer, batch)
        for _, stage, own in self.layers:
            keep(carry)
            carry, strays = run(_forward, stage, own, carry, trip)
            refuse_strays(strays)
        return carry, trip


def gradients(
    model: Decoder, parameters: Parameters, batches: Batch, settings: Training, teacher: Decoder | None = None
) -> tuple[Parameters, Losses]:
    """Over all of a step's batches. Every scored token counts the same, whichever it is in."""
    partition, count, totals = model.setup.partition, len(batches.ids), dict[str, Any]()
    run: Callable[..., Any] = partial(run_program, partition)
    add, everywhere, like = partial(_accumulate, partition, totals), partition.replicated, partition.shardings_of
    shares = np.reciprocal(np.array([(batches.targets != UNSCORED).sum(), count, count], np.float32))
    factors = np.array([1, settings.balance_loss, settings.z_loss], np.float32)
    forward = _Pass(model, parameters, batches.ids.shape[1:])
    teaching = teacher and _Pass(teacher, {}, batches.ids.shape[1:])
    heads, outer, carried = (model.ends, teacher and teacher.ends), forward.outer, forward.carried
    for batch in map(Batch._make, zip(*batches, strict=True)):
        inputs: list[_Carry] = []
        taught = teaching(batch, lambda _: None)[0].x if teaching else None
        carry, trip = forward(batch, inputs.append)
        operands = outer, carry, (batch.targets, taught), shares, factors
        (found, back), losses = run(_turn_back, heads, *operands, shardings=((like(outer), carried), everywhere))
        add("losses", losses)
        add(owner(None), found)
        for name, stage, own in reversed(forward.layers):
            found, back = run(_backward, stage, own, inputs.pop(), trip, back, shardings=(like(own), carried))
            add(name, found)
        if outer:
            add(owner(None), run(_begin_backward, model.ends, outer, batch, back, shardings=like(outer)))
    return {name: totals[name] for name in parameters}, totals["losses"]
