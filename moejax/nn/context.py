"""What a layer is given beside its input: the batch, its part of the cache, and the hooks at its points."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Bool, Int32

from moejax.errors import MoejaxError
from moejax.kernels.attention.options import PLAIN
from moejax.kernels.formulas import XLA, Formulas
from moejax.nn.batch import Batch
from moejax.nn.cache import Auxiliary, Mixer, MixerState
from moejax.nn.points import IN_EXPERTS, INPUT_OF, ROUTING, Places
from moejax.nn.tree import weights_of

SHOWN_TO_HOOKS = ("residual", "key_positions", "mlp_in", *ROUTING)


class _NotYetPassed(MoejaxError, AttributeError):
    pass


class At(SimpleNamespace):
    """Tells an edit where it is. It also has the layer's `residual`, `mlp_in` and routing, once those have passed.

    Attributes:
        layer: The layer's number, as a traced array.
        ids, mask, modality: As in a `Trace`, each [batch, tokens]. On padding, `x` is a copy of a real token's.
        positions: Each token's place in its own sequence.
        key_positions: At `attention`, each key's place, or -1 if the token cannot see it. With a cache there is a key
            for every place that a sequence could fill, so such an edit is slow for long contexts.
    """

    layer: Int32[Array, ""]
    ids: Int32[Array, "batch tokens"]
    positions: Int32[Array, "batch tokens"]
    mask: Bool[Array, "batch tokens"]
    modality: Int32[Array, "batch tokens"]
    key_positions: Int32[Array, "batch tokens keys"]

    @property
    def key(self) -> Array:
        """A random key, which follows from the edit's seed, the layer, the batch's tokens and any training step."""
        # Any odd numbers would do. The shift keeps two tokens' changes from cancelling in the sum.
        mixed = (self.ids.view(jnp.uint32) + 1) * jnp.uint32(0x9E3779B1)
        mixed ^= (self.positions.view(jnp.uint32) + 1) * jnp.uint32(0x85EBCA77)
        mixed = (mixed ^ mixed >> 15) * jnp.uint32(0xC2B2AE3D)
        of_layer = jax.random.fold_in(jax.random.key(self._seed), self.layer)
        return jax.random.fold_in(of_layer, mixed.sum(where=self.mask, dtype=jnp.uint32))

    def __getattr__(self, name: str) -> Any:
        names = ", ".join(each for each in (*vars(self), "key") if not each.startswith("_"))
        raise _NotYetPassed(f"at this point `at` has no {name!r}, but only {names}")


jax.tree_util.register_pytree_node(At, lambda at: ([vars(at)], None), lambda _, parts: At(**parts[0]))


class Hook(NamedTuple):
    """Changes the activation at a point."""

    point: str
    function: Callable[[Array, At], Array]


class Observer(NamedTuple):
    """Reads each layer's activations, inside the compiled program. What it gives, a pytree or None, is an output."""

    function: Callable[[dict[str, Array], Batch], Any]
    opens_experts: bool = False  # it reads what is inside them, so they must run unfused
    opens_attention: bool = False  # it reads the patterns, which no kernel ever forms

    def in_layer(self, index: int) -> "Observer":
        return self


NO_OBSERVER = Observer(lambda activations, batch: None)


@dataclass(frozen=True)
class _Recorder:
    points: tuple[str, ...]

    def __call__(self, activations: dict[str, Array], batch: Batch) -> dict[str, Array]:
        return {point: activations[point] for point in self.points if point in activations}


def recorder(points: tuple[str, ...]) -> Observer:
    return Observer(_Recorder(points), any(point in IN_EXPERTS for point in points), "attention" in points)


@dataclass(frozen=True)
class Recorders:
    """A `recorder` for each layer. Layers that record the same points share their programs."""

    places: Places
    everywhere: tuple[str, ...] = ()

    def in_layer(self, index: int) -> Observer:
        if not (self.places or self.everywhere):
            return NO_OBSERVER
        return recorder((*(point for point, layer in self.places if layer == index), *self.everywhere))


Observers = Observer | Recorders


class Context:
    """What a layer is given beside its input. Pass it on to every block that takes one.

    Attributes:
        batch: Its `ids`, `positions`, `mask` and `modality` are each [batch, tokens].
        layer: The layer's number. It is traced, so that layers share their programs.
        top_k: How many experts to choose. Pass their ids through `tap("expert_ids", ids)`, which sets some to -1.
    """

    batch: Batch
    layer: Int32[Array, ""]
    top_k: int

    def __init__(
        self,
        batch: Batch,
        layer: Int32[Array, ""],
        top_k: int = 0,
        hooks: Sequence[Hook] = (),
        state: MixerState | None = None,
        observer: Observer = NO_OBSERVER,
        formulas: Formulas = XLA,
        auxiliary: dict[str, Any] | None = None,
    ) -> None:
        self.batch, self.layer, self.top_k = batch, layer, top_k
        self._hooks, self._formulas = hooks, formulas
        self._activations: dict[str, Array] = {}  # one that nothing reads costs nothing
        self._tapped: dict[str, Array] = {}  # as the hooks left them
        self._opens_experts = observer.opens_experts or any(map(self._is_hooked, IN_EXPERTS))
        self._opens_attention = observer.opens_attention or self._is_hooked("attention")
        self._state = state  # None if there is no cache
        self._auxiliary = auxiliary and dict(auxiliary)
        self._chosen = PLAIN  # the blocks that an indexer has chosen for this layer's attention
        self._advanced: set[str] = set()  # the states that have taken these tokens

    def tap(self, point: str, value: Array) -> Array:
        """Lets traces read a value, and edits change it. Go on with what this returns."""
        value = self._formulas.rounded(self._tap_for_kernel(point, value))
        self._activations[point] = self._tapped[point] = value
        return value

    def _tap_for_kernel(self, point: str, value: Array) -> Array:
        """For a value that goes on only to a kernel. XLA fuses nothing into one, so it needs no rounded copy."""
        for hook in self._hooks:
            if hook.point == point:
                value = hook.function(value, self._at())
        self._activations[point] = self._tapped[point] = value
        return value

    def _note_input(self, x: Array, *linears: nnx.Module) -> None:
        """Records for calibration the input of these matrices, where no named point has it."""
        self._activations[INPUT_OF + " ".join(role for linear in linears for role in weights_of(linear))] = x

    def _is_hooked(self, point: str) -> bool:
        return any(hook.point == point for hook in self._hooks)

    def _at(self) -> At:
        batch = self.batch
        passed = {point: self._activations[point] for point in SHOWN_TO_HOOKS if point in self._activations}
        return At(
            layer=self.layer,
            ids=batch.ids,
            positions=batch.positions,
            mask=batch.mask,
            modality=batch.modality,
            **passed,
        )

    def _mix(self, mixer: Mixer, function: Callable[[Any], tuple[Array, Any]]) -> Array:
        """`function` takes the mixer's state, and gives its output and its new state."""
        if self._state is None:
            return function(mixer._empty_state(*self.batch.ordered_shape))[0]
        self._advance_once("")
        output, self._state = function(self._state)
        return output

    def _recall(self, block: Auxiliary, function: Callable[[Any], tuple[Any, Any]]) -> Any:
        """Like `_mix`, for an auxiliary state. Without a cache, `function` is given None."""
        if not self._auxiliary:
            return function(None)[0]
        self._advance_once(block.name)
        output, self._auxiliary[block.name] = function(self._auxiliary[block.name])
        return output

    def _advance_once(self, name: str) -> None:
        if name in self._advanced:
            raise MoejaxError("a layer attends twice, and a cache holds one state for each; it can score, not generate")
        self._advanced.add(name)
