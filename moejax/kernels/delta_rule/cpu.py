import jax
import jax.numpy as jnp
from jax import Array

from moejax.kernels import native
from moejax.kernels.delta_rule import DeltaInputs, DeltaState, Heads
from moejax.kernels.dispatch import Target


def decline(target: Target, *_: object) -> None:
    """It takes any size."""


def has_gradient(*_: object) -> bool:
    return False


def run(
    target: Target,
    heads: Heads,
    inputs: DeltaInputs,
    filters: Array,
    state: DeltaState,
    starts: Array,
    stops: Array,
    slots: Array | None,
    firsts: Array | None,
) -> tuple[Array, DeltaState]:
    values = jax.ShapeDtypeStruct(
        (*inputs.channels.shape[:2], heads.count * heads.group * heads.value_size), jnp.float32
    )
    kernel = native.kernel("moejax_delta_rule", [values, *state], input_output_aliases={4: 1, 5: 2})
    places = native.places(starts, stops, slots, firsts)
    results, *after = kernel(*inputs, filters, *state, *places, alternate=heads.alternate)
    return results, DeltaState(*after)
