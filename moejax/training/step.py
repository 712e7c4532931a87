"""One step of the optimizer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from moejax.model import Decoder, Routing
from moejax.parallel import Partition
from moejax.training.data import UNSCORED, Batch
from moejax.training.losses import Losses, batch_losses
from moejax.training.parameters import Parameters, with_parameters
from moejax.training.settings import Training


class State(NamedTuple):
    parameters: Parameters
    optimizer: Any


def default_optimizer(settings: Training) -> optax.GradientTransformation:
    """AdamW. A cosine schedule ends at a tenth of the rate."""

    def rate(step: Any) -> Array:
        warm = jnp.minimum(1, (step + 1) / (settings.warmup_steps + 1))
        if settings.schedule == "constant":
            return settings.learning_rate * warm
        decay = optax.cosine_decay_schedule(settings.learning_rate, settings.steps - settings.warmup_steps, 0.1)
        return warm * decay(jnp.maximum(0, step - settings.warmup_steps))

    def matrices(parameters: Parameters) -> dict[str, bool]:
        return {key: array.ndim > 1 for key, array in parameters.items()}

    clip = optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()
    return optax.chain(clip, optax.adamw(rate, weight_decay=settings.weight_decay, mask=matrices))


def state_shardings(partition: Partition, optimizer: optax.GradientTransformation, parameters: Parameters) -> State:
    """Whatever the optimizer keeps for a parameter, in its shape, is sharded like it."""

    def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
        like = parameters.get(getattr(path[-1], "key", "")) if path else None
        return partition.sharding_of(like if like is not None and like.shape == leaf.shape else None)

    return jax.tree.map_with_path(sharding, State(parameters, jax.eval_shape(optimizer.init, parameters)))


def first_state(optimizer: optax.GradientTransformation, parameters: Parameters) -> State:
    """Float32 copies."""
    copies = jax.tree.map(lambda array: jnp.array(array, jnp.float32), parameters)
    return State(copies, optimizer.init(copies))


def gradients(
    settings: Training, parameters: Parameters, model: Decoder, routing: Routing, batches: Batch
) -> tuple[Parameters, Losses]:
    """Every scored token counts the same, whichever batch it is in."""
    count, scored = len(batches.ids), (batches.targets != UNSCORED).sum()

    def objective(parameters: Parameters, batch: Batch) -> tuple[Array, Losses]:
        found = batch_losses(with_parameters(model, parameters), routing, batch, settings.rematerialise)
        found = Losses(found.loss / scored, found.balance_loss / count, found.z_loss / count)
        factors = 1, settings.balance_loss, settings.z_loss
        return jnp.stack([factor * loss for factor, loss in zip(factors, found, strict=True) if factor]).sum(), found

    def add(total: Any, batch: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, jax.grad(objective, has_aux=True)(parameters, batch)), None

    if count == 1:
        return jax.grad(objective, has_aux=True)(parameters, jax.tree.map(lambda array: array[0], batches))
    return lax.scan(add, (jax.tree.map(jnp.zeros_like, parameters), Losses(*jnp.zeros(3))), batches)[0]


def compile_step(settings: Training, optimizer: optax.GradientTransformation, shardings: State, everywhere: Any) -> Any:
    """The step takes the state, which it uses up, and then the model, its routing and the batches."""

    def step(state: State, model: Decoder, routing: Routing, batches: Batch) -> tuple[State, dict[str, Array]]:
        found, losses = gradients(settings, state.parameters, model, routing, batches)
        updates, kept = optimizer.update(found, state.optimizer, state.parameters)
        measures = losses._asdict() | {"gradient_norm": optax.tree.norm(found)}
        return State(optax.apply_updates(state.parameters, updates), kept), measures

    return jax.jit(step, donate_argnums=0, out_shardings=(shardings, everywhere))
