"""A user's function at a point of some layers, as data that enters the compiled step.

JAX reads what a function closes over when it first traces it for a shape, and never again. So before a model runs,
each edit's function is traced anew, alone, which takes a millisecond or two for each shape. If a trace has changed,
the function gets a new `EditFunction`, for which JAX has no programs yet.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jaxtyping import UInt32

from moejax.digests import Computation, computation_of, shapes_of
from moejax.errors import MoejaxError
from moejax.nn.config import ModelConfig
from moejax.nn.context import SHOWN_TO_HOOKS, At
from moejax.nn.points import checked_layers

_MOST_SHAPES = 64  # past these it starts afresh, so that tracing them all stays quick


class EditFunction:
    """A function without its arrays, for as long as all that it closes over stays the same. Equal only to itself."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure  # of a pytree, whose leaves are the arrays
        self.traces: dict[Any, Computation] = {}  # by the shapes that it was given
        self._successor: EditFunction | None = None

    def _trace(self, shapes: Any) -> Computation:
        def call(arrays: Any, operands: Any) -> Any:
            return jax.tree.unflatten(self.structure, arrays)(*operands)

        return computation_of(call, *jax.tree.unflatten(*shapes))

    def note_call(self, arrays: Any, operands: Any) -> None:
        """Called as a program is traced."""
        leaves, structure = jax.tree.flatten(shapes_of((arrays, operands)))
        if (shapes := (structure, tuple(leaves))) not in self.traces:
            self.traces[shapes] = self._trace(shapes)

    def _has_changed(self) -> bool:
        try:
            return any(self._trace(shapes) != before for shapes, before in list(self.traces.items()))
        except Exception:  # it no longer takes those shapes. If it takes none, running it will say so
            return True

    def as_it_is_now(self) -> "EditFunction":
        latest = self
        while latest._successor:
            latest = latest._successor
        if len(latest.traces) > _MOST_SHAPES or latest._has_changed():
            latest._successor = EditFunction(self.structure)
        return latest._successor or latest


@lru_cache(maxsize=256)
def _shared_function(structure: Any) -> EditFunction:
    """So that edits which differ only in their arrays share their programs."""
    return EditFunction(structure)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    point: str = field(metadata={"static": True})
    layers: tuple[int, ...] | None = field(metadata={"static": True})  # None is each that has the point
    function: EditFunction = field(metadata={"static": True})
    arrays: tuple[Array, ...]  # the function's data
    first_state: Any  # None if it keeps none
    seed: UInt32[Array, ""]  # of `at.key`

    @classmethod
    def of(
        cls, config: ModelConfig, point: str, function: Callable[..., Any], layers: Any, state: Any, seed: int = 0
    ) -> "Edit":
        named = checked_layers(config, point, layers)
        if not callable(function):
            raise MoejaxError(f"an edit of {point!r} takes a function, not {function!r:.60}")
        _require_parameters(point, function, ("x", "at") if state is None else ("x", "at", "state"))
        leaves, structure = jax.tree.flatten(function)
        if not leaves or leaves[0] is function:
            leaves, structure = jax.tree.flatten(Partial(lambda *operands: function(*operands)))
            bare = EditFunction(structure)
        else:
            bare = _shared_function(structure).as_it_is_now()
        arrays, state = jax.tree.map(_copy, (tuple(leaves), state))
        return cls(point, None if layers is None else named, bare, arrays, state, jnp.uint32(seed))

    def in_step(self, number: int) -> "Edit":
        """Reseeds the edit for a training step, so that a row which comes again gets other random numbers."""
        return replace(self, seed=self.seed + np.uint32(number))

    def states_for(self, sequences: int) -> Any:
        return jax.tree.map(lambda first: jnp.broadcast_to(first, (sequences, *first.shape)), self.first_state)


def _require_parameters(point: str, function: Callable[..., Any], names: tuple[str, ...]) -> None:
    """Checks the function's signature now, or a mistake would show only when the view first runs."""
    with suppress(ValueError):  # it has no signature
        try:
            inspect.signature(function).bind(*names)
        except TypeError as error:
            raise MoejaxError(f"an edit of {point!r} is called as fn({', '.join(names)}): {error}") from None


def _copy(leaf: Any) -> Array:
    if not isinstance(leaf, Array | np.ndarray | np.generic | Number):
        raise MoejaxError(f"an edit's data and state must be arrays or numbers, not {leaf!r:.60}; close over the rest")
    return leaf.copy() if isinstance(leaf, Array) else jnp.asarray(np.array(leaf))


def _where(condition: Array, new: Any, old: Any) -> Any:
    """`jnp.where` over pytrees, with a condition that matches the arrays' leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(condition, range(condition.ndim, max(a.ndim, b.ndim))), a, b), new, old
    )


def _filled(x: Array, real: Array) -> Array:
    """Padding gets a real token's values. Its own are often zeros, at which a norm's gradient is NaN."""
    return _where(real, x, lax.stop_gradient(x[jnp.unravel_index(real.argmax(), real.shape)]))


def _each(rows: Callable[[Array], Array], x: Array, at: At) -> tuple[Array, dict[str, Array]]:
    by_token = {name: value for name, value in vars(at).items() if name not in ("layer", "_seed")}
    return jax.tree.map(rows, (x, by_token))


class EditHook:
    """An edit at work in one layer. It leaves padding alone. Afterwards `state` is that of the sequences' ends."""

    def __init__(self, edit: Edit, layer: int, state: Any, slots: Array | None) -> None:
        self._edit, self._slots, self.point, self.state = edit, slots, edit.point, state
        self._name = f"the edit of {edit.point!r} in layer {layer}"

    def __call__(self, x: Array, at: At) -> Array:
        passed = {point: _filled(value, at.mask) for point, value in vars(at).items() if point in SHOWN_TO_HOOKS}
        operands = _filled(x, at.mask), At(**vars(at) | passed, _seed=self._edit.seed)
        if self._edit.first_state is None:
            new = self._like(x, self._call(*operands), "its result")
        else:
            self.state, new = (self._token_by_token if self._slots is None else self._row_by_row)(self.state, *operands)
        return _where(at.mask, new, x)

    def _call(self, *operands: Any) -> Any:
        edit = self._edit
        result = (function := jax.tree.unflatten(edit.function.structure, edit.arrays))(*operands)
        if list(map(id, jax.tree.leaves(function))) != list(map(id, edit.arrays)):
            raise MoejaxError(f"{self._name} changes its own variables, which would be lost; keep them in `state`")
        edit.function.note_call(edit.arrays, operands)
        return result

    def _like(self, old: Array, new: Any, what: str) -> Array:
        if not isinstance(new, Array | np.ndarray) or new.shape != old.shape:
            found = f"shape {new.shape}" if hasattr(new, "shape") else f"type {type(new).__name__}"
            raise MoejaxError(f"{self._name}: {what} must be an array of shape {old.shape}, and has {found}")
        if jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact):
            raise MoejaxError(f"{self._name}: {what} must stay {old.dtype}, and is {new.dtype}")
        return jnp.asarray(new) if new.dtype == old.dtype else jnp.asarray(new, old.dtype)

    def _one_token(self, state: Any, x: Array, at: At) -> tuple[Any, Array]:
        before = _where(at.positions[:, 0] == 0, self._edit.first_state, state)
        result = self._call(x, at, before)
        structure: Any = jax.tree.structure
        if not isinstance(result, tuple) or len(result) != 2 or structure(result[1]) != structure(state):
            raise MoejaxError(f"{self._name} must return (x, state), with a state like the one that it was given")
        after = jax.tree.map(lambda old, new: self._like(old, new, "its state"), state, result[1])
        return _where(at.mask[:, 0], after, state), self._like(x, result[0], "its result")

    def _token_by_token(self, state: Any, x: Array, at: At) -> tuple[Any, Array]:
        def step(state: Any, token: Any) -> tuple[Any, Array]:
            return self._one_token(state, token[0], At(**vars(at) | token[1]))

        state, x = lax.scan(step, state, _each(lambda array: array.swapaxes(0, 1)[:, :, None], x, at))
        return state, x[:, :, 0].swapaxes(0, 1)

    def _row_by_row(self, states: Any, x: Array, at: At) -> tuple[Any, Array]:
        """Rows of a prompt continue each other in one slot. Rows of one token never do, so they go together."""

        def step(states: Any, rows: Any) -> tuple[Any, Array]:
            (x, facts), slots = rows
            own = jax.tree.map(lambda array: array[slots], states)
            own, x = self._token_by_token(own, x, At(**vars(at) | facts))
            slots = jnp.where(facts["mask"].any(axis=1), slots, np.iinfo(np.int32).max)
            return jax.tree.map(lambda array, new: array.at[slots].set(new, mode="drop"), states, own), x

        def grouped(array: Any) -> Array:
            return array[None] if x.shape[1] == 1 else array[:, None]

        states, result = lax.scan(step, states, (_each(grouped, x, at), grouped(self._slots)))
        return states, result.reshape(x.shape)
