"""How version 1 of the stored formats named a model. It serves only to open what was stored then.

It is blind to the order of weights, to an edit's function and, with `any_layout`, to the values of packed weights.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from moejax.digests import digest, unusual_fields
from moejax.kernels import NO_EXPERT
from moejax.model.decoder import Decoder
from moejax.model.weights import SLOTS
from moejax.parallel.watchdog import run_watched
from moejax.quant import PackedWeight


@jax.jit
def _checksum(array: Array) -> Array:
    """The same on any mesh, since neither order nor padding with zeros changes it."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    return lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}")).sum(dtype=jnp.uint32)


def fingerprint(model: Decoder, *, any_layout: bool = False) -> str:
    def describe(leaf: Any) -> Any:
        if isinstance(leaf, PackedWeight):
            return [leaf.format.name, *([] if any_layout else map(describe, jax.tree.leaves(leaf)))]
        return int(run_watched(_checksum, leaf)) if leaf.size else 0

    weights = {
        str(name): [describe(leaf) for leaf in jax.tree.leaves(weight, lambda node: isinstance(node, PackedWeight))]
        for name, weight in model.weights().items()
        if name[1] != SLOTS
    }
    numerics = [] if any_layout else [model.setup.kernels.backend, model.setup.dtype.name]
    replay = (own := model.routing.replay) and (own.ids, (own.ids == NO_EXPERT).all(axis=(0, 3)))
    steering = model.routing.counts(model.config), model.routing.steering, replay
    edits = [[edit.point, edit.layers, *map(describe, jax.tree.leaves(edit))] for edit in model.edits]
    return digest([unusual_fields(model.config), weights, steering, numerics, edits])
