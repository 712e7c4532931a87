"""A loss, and its gradients, over a step's batches."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

from moejax.decoder import Decoder
from moejax.decoder.backward import Backpropagation, Carry, Parameters, add, with_parameters
from moejax.decoder.losses import RouterSums
from moejax.decoder.programs import run_program
from moejax.nn.batch import Batch, at_columns
from moejax.nn.config import ModelConfig
from moejax.nn.context import NO_OBSERVER, Observer
from moejax.training.batches import Examples
from moejax.training.data import Step
from moejax.training.objectives import CrossEntropy, Head, Objective, Sums
from moejax.training.parameters import ModelParameters, part_name
from moejax.training.settings import Training


class Loss(NamedTuple):
    objective: Objective = CrossEntropy()
    reference: Decoder | None = None  # a frozen model that also sees every batch: a teacher, or the policy as it began
    name: str | None = None  # by which a checkpoint knows it, unless it is the usual one


class Measured(NamedTuple):
    """Still on the devices, so that the update can be launched before anything is waited for."""

    sums: list[Sums]  # by batch
    divisor: int
    routers: list[RouterSums]  # by batch and then by layer

    def means(self) -> dict[str, float]:
        sums = {name: sum(float(each[name]) for each in self.sums) for name in self.sums[0]}
        count = sums.pop("count", self.divisor)
        over = {"loss": self.divisor, "balance_loss": len(self.sums), "z_loss": len(self.sums)}
        return {name: sums[name] / over.get(name, count) for name in over | sums}


@dataclass(frozen=True)
class _SummingRouters:
    config: ModelConfig

    def __call__(self, activations: dict[str, Array], batch: Batch) -> RouterSums:
        router, experts = self.config.router, self.config.expert_count
        if not {"router_logits", "expert_ids"} <= activations.keys():
            return RouterSums.zeros(experts)
        # In this order, a token that several sequences share counts for each.
        logits, ids = (batch.padding_last(activations[point]) for point in ("router_logits", "expert_ids"))
        return RouterSums.of(router, experts, logits, ids, batch.ordered_mask)


@dataclass(frozen=True)
class _HeadProgram:
    """The sums of a batch's measures, and given `factors` the gradients too."""

    objective: Objective

    def __call__(
        self,
        fixed: tuple[Decoder, Head | None],
        parameters: Parameters,
        carry: Carry,
        examples: Examples,
        factors: Float32[Array, "3"] | None,
    ) -> tuple[tuple[Parameters, Carry] | None, Sums]:
        model, reference = fixed
        columns: Any = examples.columns
        reference = reference and reference._replace(hidden=at_columns(reference.hidden, columns))

        def sums_of(parameters: Parameters, carry: Carry) -> Sums:
            own = Head(with_parameters(model, parameters), at_columns(carry.x, columns))
            sums = self.objective(own, reference, examples)
            return sums | dict(zip(("balance_loss", "z_loss"), carry.totals.losses(), strict=True))

        def weighted(parameters: Parameters, carry: Carry, factors: Array) -> tuple[Array, Sums]:
            sums = sums_of(parameters, carry)
            return (factors * jnp.stack([sums["loss"], sums["balance_loss"], sums["z_loss"]])).sum(), sums

        if factors is None:
            return None, sums_of(parameters, carry)
        return jax.grad(weighted, (0, 1), has_aux=True)(parameters, carry, factors)


def _backpropagation(model: Decoder, parameters: ModelParameters, routers: list[RouterSums] | None) -> Backpropagation:
    """The sums of each layer's router are added to `routers`, if that is given."""
    observer = NO_OBSERVER if routers is None else Observer(_SummingRouters(model.config))
    parts = {None: model.without_layers()} | dict(enumerate(model.placed().hooked_layers(observer)))
    plain = Backpropagation(model.runtime, lambda index: (parts[index], parameters.get(part_name(index), {})))
    if routers is None:
        return plain
    return replace(plain, first_totals=RouterSums.zeros(model.config.expert_count), observed=routers.extend)


class _Passes:
    """The passes through the model and its reference, for one step's batches."""

    def __init__(self, model: Decoder, parameters: ModelParameters, loss: Loss, step: Step) -> None:
        self._model, self._parameters, self._loss = model, parameters, loss
        self.measured = Measured([], step.divisor, [])
        self._usual = _backpropagation(model, parameters, self.measured.routers)
        self._of_reference = loss.reference and _backpropagation(loss.reference, {}, None)

    def own(self, examples: Examples) -> Backpropagation:
        if examples.routes is None:
            return self._usual
        model, real = self._model, np.arange(examples.routes.shape[2]) < examples.batch.stops[:, None]
        routing = model.routing.replaying(model.config, examples.routes, real)
        return _backpropagation(model.with_routing(routing), self._parameters, self.measured.routers)

    def through_head(self, examples: Examples, factors: np.ndarray | None, carry: Carry) -> Any:
        """Notes the batch's measures, and gives any gradients."""
        partition, batch, reference = self._model.runtime.partition, examples.batch, None
        if self._of_reference:
            reference = Head(self._of_reference.part(None)[0], self._of_reference.forward(batch)[0].x)
        head, parameters = self._usual.part(None)
        operands = (head, reference), parameters, carry, examples._replace(routes=None), factors
        of_gradients = partition.shardings_of(parameters), self._usual.carry_sharding(batch)
        shardings = None if factors is None else (of_gradients, partition.replicated)
        found, sums = run_program(partition, _HeadProgram(self._loss.objective), *operands, shardings=shardings)
        self.measured.sums.append(sums)
        return found


def measure(model: Decoder, parameters: ModelParameters, loss: Loss, step: Step) -> Measured:
    """Measures the loss without gradients, reusing the forward programs of `gradients`."""
    passes = _Passes(model, parameters, loss, step)
    for examples in step.batches:
        passes.through_head(examples, None, passes.own(examples).forward(examples.batch)[0])
        passes.measured.routers.clear()  # nothing reads them, and there may be very many
    return passes.measured


def gradients(
    model: Decoder, parameters: ModelParameters, loss: Loss, step: Step, settings: Training
) -> tuple[ModelParameters, Measured]:
    partition, passes, totals = model.runtime.partition, _Passes(model, parameters, loss, step), dict[str, Any]()
    batches = step.batches
    factors = np.array([1 / step.divisor, settings.balance_loss / len(batches), settings.z_loss / len(batches)], "f")
    for examples in batches:
        of_loss = partial(passes.through_head, examples, factors)
        for index, found in passes.own(examples).gradients(examples.batch, of_loss):
            if (name := part_name(index)) in totals:
                shardings = partition.shardings_of(found)
                found = run_program(partition, add, found, totals[name], shardings=shardings, donated=(0,))
            totals[name] = found
    return {name: totals[name] for name in parameters}, passes.measured
