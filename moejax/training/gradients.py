"""Fine-tuning's loss, and its gradients over a step's batches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

from moejax.decoder import Decoder
from moejax.decoder.backward import Backpropagation, Carry, Parameters, add, with_parameters
from moejax.decoder.losses import RouterSums, divergences, log_probabilities
from moejax.decoder.programs import run_program
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden
from moejax.nn.config import ModelConfig
from moejax.nn.context import NO_OBSERVER, Observer
from moejax.training.data import UNSCORED, Examples
from moejax.training.parameters import ModelParameters, part_name
from moejax.training.settings import Training


class Losses(NamedTuple):
    loss: Float32[Array, ""]
    balance_loss: Float32[Array, ""]
    z_loss: Float32[Array, ""]


@dataclass(frozen=True)
class _SummingRouters:
    config: ModelConfig

    def __call__(self, activations: dict[str, Array], batch: Batch) -> RouterSums:
        router, experts = self.config.router, self.config.expert_count
        if not {"router_logits", "expert_ids"} <= activations.keys():
            return RouterSums.zeros(experts)
        return RouterSums.of(router, experts, activations["router_logits"], activations["expert_ids"], batch.mask)


def _loss_gradients(
    heads: tuple[Decoder, Decoder | None],
    parameters: Parameters,
    carry: Carry,
    wanted: tuple[Array, Hidden | None],
    shares: Float32[Array, "3"],
    factors: Float32[Array, "3"],
) -> tuple[tuple[Parameters, Carry], Losses]:
    """For each of the losses, `shares` are this batch's part in the step's, and `factors` that in the objective."""
    student, teacher = heads
    targets, teacher_hidden = wanted

    def objective(parameters: Parameters, carry: Carry) -> tuple[Array, Losses]:
        model = with_parameters(student, parameters)
        if teacher is None or teacher_hidden is None:
            each = -log_probabilities(model, carry.x, targets)
        else:
            each = divergences(model, carry.x, teacher, teacher_hidden)
        losses = shares * jnp.stack([jnp.where(targets == UNSCORED, 0, each).sum(), *carry.totals.losses()])
        return (factors * losses).sum(), Losses(*losses)

    return jax.grad(objective, (0, 1), has_aux=True)(parameters, carry)


def _backpropagation(model: Decoder, parameters: ModelParameters, sums_routers: bool) -> Backpropagation:
    observer = Observer(_SummingRouters(model.config)) if sums_routers else NO_OBSERVER
    parts = {None: model.without_layers()} | dict(enumerate(model.hooked_layers(observer)))
    zeros = RouterSums.zeros(model.config.expert_count) if sums_routers else None
    return Backpropagation(model.runtime, lambda index: (parts[index], parameters.get(part_name(index), {})), zeros)


def gradients(
    model: Decoder,
    parameters: ModelParameters,
    batches: Sequence[Examples],
    settings: Training,
    teacher: Decoder | None = None,
) -> tuple[ModelParameters, Losses]:
    """Over all of a step's batches. Every scored token counts the same, whichever it is in."""
    partition, totals = model.runtime.partition, dict[str, Any]()
    scored = sum((targets != UNSCORED).sum() for _, targets in batches)
    shares = np.reciprocal(np.array([scored, len(batches), len(batches)], np.float32))
    factors = np.array([1, settings.balance_loss, settings.z_loss], np.float32)
    student = _backpropagation(model, parameters, sums_routers=True)
    teaching = teacher and _backpropagation(teacher, {}, sums_routers=False)

    def accumulate(name: str, more: Any) -> None:
        if name in totals:
            shardings = partition.shardings_of(more)
            more = run_program(partition, add, more, totals[name], shardings=shardings, donated=(0,))
        totals[name] = more

    def of_loss(batch: Batch, wanted: Any, carry: Carry) -> tuple[Parameters, Carry]:
        head, of_head = student.part(None)
        operands = (head, teacher and teacher.without_layers()), of_head, carry, wanted, shares, factors
        shardings = (partition.shardings_of(of_head), student.carry_sharding(batch)), partition.replicated
        found, losses = run_program(partition, _loss_gradients, *operands, shardings=shardings)
        accumulate("losses", losses)
        return found

    for batch, targets in batches:
        teacher_hidden = teaching.forward(batch)[0].x if teaching else None
        for index, found in student.gradients(batch, partial(of_loss, batch, (targets, teacher_hidden))):
            accumulate(part_name(index), found)
    return {name: totals[name] for name in parameters}, totals["losses"]
