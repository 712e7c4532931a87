"""The one backward pass, for training and for calibration.

It goes a layer at a time, so that layers with the same types share a forward and a backward program. Only each
layer's input is kept, and the backward program runs the layer again.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from moejax.decoder.decoder import Decoder
from moejax.decoder.forward import HookedLayer
from moejax.decoder.programs import run_program
from moejax.decoder.routing_hooks import InvalidId, refuse_invalid_ids
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden, Runtime
from moejax.nn.rope import Rotation
from moejax.nn.tree import Module, custom_variables, value_of, weights_of, with_values
from moejax.quant import AdaptedWeight

# The arrays of one layer, or of the rest of the model, that get gradients. A key is a weight's role, "ROLE.a" or
# "ROLE.b" for its adapter, `LOG_RATE`, or `CUSTOM` and then a path.
Parameters = dict[str, Array]
CUSTOM = "custom."
LOG_RATE = "delta_rate.log"  # stands for the rate itself, which must stay negative


def with_parameters(part: Module, parameters: Parameters) -> Module:
    weights: dict[str, Any] = {}
    for role, weight in weights_of(part).items():
        factors: Any = {factor: parameters[f"{role}.{factor}"] for factor in "ab" if f"{role}.{factor}" in parameters}
        if factors and isinstance(weight, AdaptedWeight):
            weights[role] = replace(weight, update=replace(weight.update, **factors))
        elif role in parameters:
            weights[role] = parameters[role]
    if LOG_RATE in parameters:
        weights["delta_rate"] = -jnp.exp(parameters[LOG_RATE])
    custom = {  # they are trained as float32, and used in the types that their modules chose
        path: parameters[CUSTOM + path].astype(value_of(node).dtype)
        for path, node in custom_variables(part).items()
        if CUSTOM + path in parameters
    }
    return with_values(part, weights, custom)


class Carry(NamedTuple):
    """What goes from layer to layer, and as its gradient, back again."""

    x: Hidden
    totals: Any  # the sum of the layers' observations so far, or None if they make none
    rotation: Rotation | None = None  # the batch's, if `rotary_emb` has parameters to train


def add(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def _start(model: Decoder, parameters: Parameters, batch: Batch) -> tuple[Hidden, Batch]:
    x, batch = with_parameters(model, parameters).start(batch)
    return x, batch._replace(rotation=jax.tree.map(model.runtime.partition.by_rows, batch.rotation))


def _start_backward(model: Decoder, parameters: Parameters, batch: Batch, gradient: Carry, of_head: Any) -> Parameters:
    def start(parameters: Parameters) -> tuple[Hidden, Rotation | None]:
        x, started = _start(model, parameters, batch)
        return x, None if gradient.rotation is None else started.rotation

    _, pull_back = jax.vjp(start, parameters)
    return add(of_head, pull_back((gradient.x, gradient.rotation))[0])


def _forward(
    layer: HookedLayer, parameters: Parameters, carry: Carry, batch: Batch
) -> tuple[Carry, tuple[list[Any], list[InvalidId]]]:
    if carry.rotation is not None:
        batch = batch._replace(rotation=carry.rotation)
    output = replace(layer, layer=with_parameters(layer.layer, parameters))(carry.x, None, batch)
    totals = None if carry.totals is None else add(carry.totals, *output.observations)
    return Carry(output.x, totals, carry.rotation), (output.observations, output.invalid_ids)


def _backward(
    layer: HookedLayer, parameters: Parameters, carry: Carry, batch: Batch, gradient: Carry
) -> tuple[Parameters, Carry]:
    def forward(parameters: Parameters, carry: Carry) -> Carry:
        return _forward(layer, parameters, carry, batch)[0]

    _, pull_back = jax.vjp(forward, parameters, carry._replace(x=carry.x.astype(jnp.float32)))
    return pull_back(gradient)


@dataclass(frozen=True)
class Backpropagation:
    """`part(index)` gives a `HookedLayer`, or for None the model without its layers, and that part's parameters.

    Each is asked for only when it is needed, so it may be read from a file then.
    """

    runtime: Runtime
    part: Callable[[int | None], tuple[Any, Parameters]]
    first_totals: Any = None
    observed: Callable[[list[Any]], object] = lambda observations: None  # is given each layer's, on the way forward

    def carry_sharding(self, batch: Batch) -> Any:
        partition = self.runtime.partition
        return Carry._make([partition.hidden_sharding(*batch.ids.shape), partition.replicated, partition.replicated])

    def forward(self, batch: Batch, keep: Callable[[Carry], object] = lambda carry: None) -> tuple[Carry, Batch]:
        """`keep` is given each layer's input."""
        partition, carried = self.runtime.partition, self.carry_sharding(batch)
        model, parameters = self.part(None)
        shardings = carried, partition.replicated
        of_batch = Batch._make(None if name == "rotation" else partition.replicated for name in Batch._fields)
        x, batch = run_program(partition, _start, model, parameters, batch, shardings=(carried.x, of_batch))
        trains_rope = any(key.startswith(f"{CUSTOM}rotary_emb.") for key in parameters)
        carry = Carry(x, self.first_totals, batch.rotation if trains_rope else None)
        del model, parameters  # before the next are read
        for index in range(self.runtime.config.layer_count):
            keep(carry)
            operands = *self.part(index), carry, batch
            carry, (observations, invalid_ids) = run_program(partition, _forward, *operands, shardings=shardings)
            refuse_invalid_ids(invalid_ids)
            self.observed(observations)
        return carry, batch

    def gradients(
        self,
        batch: Batch,
        of_loss: Callable[[Carry], tuple[Parameters, Carry]],
        kept_as: Callable[[Carry], Carry] = lambda carry: carry,
    ) -> Iterator[tuple[int | None, Parameters]]:
        """Yields each part's gradients, from the last layer to the first, and then those outside the layers.

        `of_loss` takes the last layer's output, and gives the loss's gradients for the head's parameters and for that.
        """
        partition, carried = self.runtime.partition, self.carry_sharding(batch)
        inputs: list[Carry] = []
        carry, started = self.forward(batch, lambda carry: inputs.append(kept_as(carry)))
        of_head, gradient = of_loss(carry)
        for index in reversed(range(len(inputs))):
            layer, parameters = self.part(index)
            operands = layer, parameters, inputs.pop(), started, gradient
            shardings = partition.shardings_of(parameters), carried
            found, gradient = run_program(partition, _backward, *operands, shardings=shardings)
            yield index, found
            del layer, parameters, operands, found  # before the next are read
        if of_head:
            model, parameters = self.part(None)
            shardings = partition.shardings_of(parameters)
            arguments = model, parameters, batch, gradient, of_head
            yield None, run_program(partition, _start_backward, *arguments, shardings=shardings)
