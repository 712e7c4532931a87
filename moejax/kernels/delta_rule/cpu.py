import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.delta_rule import DeltaInputs, DeltaState
from moejax.kernels.dispatch import Target


def decline(target: Target, *_: object) -> None:
    """It takes any size."""


def run(
    target: Target,
    inputs: DeltaInputs,
    filters: Array,
    state: DeltaState,
    starts: Array,
    stops: Array,
    slots: Array | None,
    firsts: Array | None,
) -> tuple[Array, DeltaState]:
    heads = jax.ShapeDtypeStruct((*inputs.strengths.shape, state.memory.shape[-1]), jnp.float32)
    kernel = native.kernel("moejax_delta_rule", [heads, *state], input_output_aliases={4: 1, 5: 2})
    results, *after = kernel(*inputs, filters, *state, *native.places(starts, stops, slots, firsts))
    return results, DeltaState(*after)
