"""The one way through the layers, for generating, scoring, calibrating and training.

Whatever tells layers apart is data here, so all those with the same types are one program.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Int32

from moejax.decoder.edits import Edit, EditHook
from moejax.decoder.fusion import decode_fused
from moejax.decoder.programs import call_program
from moejax.decoder.routing import Routing
from moejax.decoder.routing_hooks import IdCheck, InvalidId, routing_hooks
from moejax.errors import MoejaxError
from moejax.kernels import expert_path
from moejax.kernels.experts.gating import SWIGLU
from moejax.kernels.shapes import require_shape
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden, Runtime
from moejax.nn.cache import LayerState
from moejax.nn.context import NO_OBSERVER, Context, Hook, Observer
from moejax.nn.moe import MLP, Experts
from moejax.nn.points import IN_EXPERTS
from moejax.nn.tree import has_custom_code, named_modules


class LayerOutput(NamedTuple):
    """The output of one layer, or of several in turn."""

    x: Hidden
    states: tuple[LayerState | None, ...]
    observations: list[Any]  # those that are not None
    invalid_ids: list[InvalidId]

    def followed_by(self, later: "LayerOutput") -> "LayerOutput":
        return LayerOutput(
            later.x,
            self.states + later.states,
            self.observations + later.observations,
            self.invalid_ids + later.invalid_ids,
        )


@dataclass(frozen=True)
class LayerOptions:
    """What a layer's program is compiled for."""

    runtime: Runtime
    expert_count: int  # 0 in a dense layer
    top_k: int  # experts for a token, unless its row asks for another number
    max_top_k: int  # the most that a row may ask for
    observer: Observer
    swap_id: int  # so that no program outlives the code that `swap` put in
    number: int = field(compare=False)  # only for messages


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class HookedLayer:
    """A layer, with all that `route`, `edit` and `trace` have hooked into it."""

    layer: Any
    index: Any  # among all layers. This and the next are int32 scalars
    sparse_index: Any
    routing: Routing
    edits: tuple[Edit, ...]
    final_edits: tuple[Edit, ...]  # of what leaves it, if no other layer follows
    options: LayerOptions = field(metadata={"static": True})

    def __call__(self, x: Hidden, state: LayerState | None, batch: Batch) -> LayerOutput:
        """With no state, the sequences begin here and none is kept."""
        before = state or LayerState(None, self.first_edit_states(len(x)))
        edits = self._edit_hooks(before.edits, batch)
        hooks = [Hook(edit.point, edit) for edit in edits]
        id_check = IdCheck()

        x, after, observed = self._run(x, before, batch, hooks[: len(self.edits)], id_check)
        if batch.deepstack is not None and len(batch.deepstack):
            x += batch.deepstack.at[self.index].get(mode="fill", fill_value=0)
        x = Context(batch, self.index + 1, hooks=hooks[len(self.edits) :]).tap("residual", x)
        if id_check.invalid_tokens is not None:
            x = jnp.where(id_check.invalid_tokens[..., None], jnp.nan, x)

        after = after._replace(edits=tuple(edit.state for edit in edits if edit.state is not None))
        return LayerOutput(x, (state and after,), [] if observed is None else [observed], id_check.examples)

    def _run(
        self, x: Hidden, state: LayerState, batch: Batch, edits: list[Hook], id_check: IdCheck
    ) -> tuple[Hidden, LayerState, Any]:
        options, limits = self.options, self._expert_limits(batch)
        is_routed = bool(jax.tree.leaves(self.routing))
        if options.observer == NO_OBSERVER and not edits and not is_routed:
            fused = decode_fused(self.layer, options.runtime, x, state.mixer, batch, options.max_top_k, limits)
            if fused is not None:
                return fused[0], state._replace(mixer=fused[1]), None

        hooks = edits
        if options.expert_count:
            steering, replayed = self.routing.of_layer(self.sparse_index, options.expert_count, batch)
            id_check.is_needed = has_custom_code(self.layer)
            sizes = options.expert_count, options.max_top_k
            hooks = routing_hooks(edits, options.runtime, *sizes, steering, replayed, limits, id_check)

        formulas = options.runtime.formulas
        ctx = Context(
            batch, self.index, options.max_top_k, hooks, state.mixer, options.observer, formulas, state.auxiliary
        )
        x = checked_call(self.layer, f"layer {options.number}", ctx.tap("residual", x), ctx)
        require_shape(
            f"the output of layer {options.number}", x, (*batch.ids.shape, options.runtime.config._residual_width)
        )
        self._require_tapped(ctx, edits)
        state = state._replace(mixer=ctx._state, auxiliary=ctx._auxiliary)
        return x.astype(jnp.float32), state, options.observer.function(ctx._activations, batch)

    def _expert_limits(self, batch: Batch) -> Int32[Array, "batch tokens"]:
        """How many experts each token may take. Padding takes none."""
        asked = jnp.zeros_like(batch.starts) if batch.top_k is None else batch.top_k
        return jnp.where(asked > 0, asked, self.options.top_k)[:, None] * batch.mask

    def _require_tapped(self, ctx: Context, edits: list[Hook]) -> None:
        """A swapped module may skip a point, and whatever is hooked there would then do nothing."""
        needed = [edit.point for edit in edits]
        if self.options.expert_count:
            needed += self.routing.points
        for point in needed:
            if point not in ctx._tapped:
                raise MoejaxError(
                    f"this view changes {point!r} in layer {self.options.number}, whose modules never reach that "
                    f"point; have them call ctx.tap({point!r}, value)"
                )

    @property
    def expert_path(self) -> str:
        """How its feed-forward block runs: "fused", or "unfused" and why."""
        if any(edit.point in IN_EXPERTS for edit in self.edits):
            return "unfused: it is edited inside"
        for _, module in named_modules(self.layer):
            if type(module) in (Experts, MLP) and (weights := module._fusable_weights()):  # type: ignore[attr-defined]
                gating = module._gating() if isinstance(module, Experts) else SWIGLU
                return expert_path(self.options.runtime.kernels, list(weights.values()), gating)
        return "unfused: it has custom modules"

    def first_edit_states(self, sequences: int) -> tuple[Any, ...]:
        edits = *self.edits, *self.final_edits
        return tuple(edit.states_for(sequences) for edit in edits if edit.first_state is not None)

    def _edit_hooks(self, states: tuple[Any, ...], batch: Batch) -> list[EditHook]:
        def for_one_sequence(states: Any) -> Any:
            return jax.tree.map(lambda array: (array.shape[1:], array.dtype), states)

        number = self.options.number
        if for_one_sequence(states) != for_one_sequence(self.first_edit_states(1)):
            raise MoejaxError(f"in layer {number}, the cache holds the state of another view's edits")
        unused = iter(states)
        numbered = [(edit, number) for edit in self.edits] + [(edit, number + 1) for edit in self.final_edits]
        return [
            EditHook(edit, layer, None if edit.first_state is None else next(unused), batch.slots)
            for edit, layer in numbered
        ]


def checked_call(module: nnx.Module, name: str, *operands: Any, method: str = "__call__") -> Any:
    """A program has no way to give back what a module writes to its variables, so that is refused."""
    before = jax.tree.leaves(module)
    result = getattr(module, method)(*operands)
    if list(map(id, jax.tree.leaves(module))) != list(map(id, before)):
        raise MoejaxError(f"a module in {name} changes its own variables as it runs, and that would be lost")
    return result


def _layer(layer: HookedLayer, x: Hidden, state: LayerState | None, batch: Batch) -> LayerOutput:
    return layer(x, state, batch)


def _recomputed_layer(layer: HookedLayer, x: Hidden, state: None, batch: Batch) -> LayerOutput:
    return jax.checkpoint(lambda *operands: _layer(*operands))(layer, x, state, batch)  # a new function each time


def run_layers(
    layers: Sequence[HookedLayer], x: Hidden, states: Sequence[LayerState | None], batch: Batch
) -> LayerOutput:
    """Without states, a gradient keeps only each layer's input, and runs the layer again."""
    output = LayerOutput(x, (), [], [])
    for layer, state in zip(layers, states, strict=True):
        function = _recomputed_layer if state is None else _layer
        output = output.followed_by(call_program(function, layer, output.x, state, batch))
    return output
