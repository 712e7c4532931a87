"""From gradients to new parameters."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float32

from moejax.decoder.backward import Parameters
from moejax.decoder.programs import run_program
from moejax.parallel import Partition
from moejax.training.parameters import ModelParameters
from moejax.training.settings import Training

_ALL = "all"


class State(NamedTuple):
    parameters: ModelParameters
    optimizer: dict[str, Any]  # for each piece of the parameters
    biases: ModelParameters  # the routers', if they are being balanced. No gradient moves them

    @property
    def trained(self) -> ModelParameters:
        names = self.parameters | self.biases
        return {name: self.parameters.get(name, {}) | self.biases.get(name, {}) for name in names}


def learning_rate(settings: Training, step: Any) -> Any:
    """Steps count from 0 here. A cosine ends at a tenth of the rate, and a line would reach 0 after the last step."""
    assert settings.steps
    numpy = jnp if isinstance(step, jax.Array) else np
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = 0 if settings.schedule == "constant" else settings.steps // 20
    rate = (settings.learning_rate or 0) * numpy.minimum(1, (step + 1) / (warmup + 1))
    done = numpy.maximum(0, step - warmup) / max(1, settings.steps - warmup)
    if settings.schedule == "cosine":
        return rate * (0.55 + 0.45 * numpy.cos(np.pi * done))
    return rate * (1 - done) if settings.schedule == "linear" else rate


@lru_cache(maxsize=8)  # the same settings give the same object, whose programs are then compiled already
def _adamw(settings: Training) -> optax.GradientTransformation:
    def rate(update: Any) -> Array:
        return learning_rate(settings, update // settings.updates_per_step)

    def matrices(of_part: Parameters) -> dict[str, bool]:
        return {key: array.ndim > 1 for key, array in of_part.items()}

    return optax.adamw(rate, weight_decay=settings.weight_decay, mask=matrices)


def _joint_norm(gradients: Any, norm: Array) -> Array:
    return jnp.hypot(norm, optax.tree.norm(gradients))


@dataclass(frozen=True)
class _Rule:
    optimizer: optax.GradientTransformation
    clip_norm: float

    def start(self, parameters: Any) -> tuple[Any, Any]:
        copies = jax.tree.map(lambda array: jnp.array(array, jnp.float32), parameters)
        return copies, self.optimizer.init(copies)

    def update(self, gradients: Any, parameters: Any, state: Any, norm: Array) -> tuple[Any, Any]:
        if self.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.clip_norm / norm), gradients)
        updates, state = self.optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state


class Optimizer:
    """AdamW treats every array alone, so it takes a layer at a time, and compiles once for them all.

    One that the user gives may not, so all the parameters are one piece to it.
    """

    def __init__(self, partition: Partition, settings: Training, given: optax.GradientTransformation | None) -> None:
        self._partition, self._in_one_piece = partition, given is not None
        self._rule = _Rule(_adamw(settings), settings.clip_norm) if given is None else _Rule(given, 0)

    def _pieces(self, parameters: ModelParameters) -> dict[str, Any]:
        return {_ALL: parameters} if self._in_one_piece else parameters

    def _joined(self, results: dict[str, tuple[Any, Any]], biases: ModelParameters) -> State:
        pieces, states = ({name: pair[index] for name, pair in results.items()} for index in range(2))
        return State(pieces[_ALL] if self._in_one_piece else pieces, states, biases)

    def _shardings(self, piece: Any) -> Any:
        """Whatever the optimizer keeps for a parameter, in its shape, is split like it."""
        by_path = dict(jax.tree.leaves_with_path(piece))
        depth = len(next(iter(by_path)))

        def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
            like = by_path.get(path[-depth:])
            return self._partition.training_sharding(like if like is not None and like.shape == leaf.shape else None)

        return jax.tree.map_with_path(sharding, jax.eval_shape(self._rule.start, piece))

    def first_state(self, parameters: ModelParameters, biases: ModelParameters) -> State:
        """The initial state, with float32 copies of the parameters."""
        results, shardings = {}, {}
        for name, piece in self._pieces(parameters).items():
            # Most layers are alike, and tracing each would take longer than a short step.
            kind = jax.tree.structure(piece), tuple(array.shape for array in jax.tree.leaves(piece))
            if kind not in shardings:
                shardings[kind] = self._shardings(piece)
            results[name] = run_program(self._partition, self._rule.start, piece, shardings=shardings[kind])
        return self._joined(results, biases)

    def update(self, state: State, gradients: ModelParameters) -> tuple[State, Float32[Array, ""]]:
        """The state is donated. Also gives the gradients' norm, before any clipping."""
        partition, pieces, results = self._partition, self._pieces(state.parameters), {}
        norm: Any = np.float32(0)
        for of_part in gradients.values():
            norm = run_program(partition, _joint_norm, of_part, norm)
        for name, found in self._pieces(gradients).items():
            old = pieces[name], state.optimizer[name]
            results[name] = run_program(
                partition, self._rule.update, found, *old, norm, shardings=partition.shardings_of(old), donated=(0, 1)
            )
        return self._joined(results, state.biases), norm
