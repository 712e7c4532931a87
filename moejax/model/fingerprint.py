"""Telling one model from another, for what is kept on disk about it."""

import hashlib
import json
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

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


def unusual_fields(settings: Any) -> dict[str, Any]:
    """Of a dataclass, those not at their defaults: a field that a later release adds then changes no digest."""
    usual = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(settings)}
    unusual = {name: value for name in usual if (value := getattr(settings, name)) != usual[name]}
    return {name: unusual_fields(value) if is_dataclass(value) else value for name, value in unusual.items()}


def digest(facts: Any) -> str:
    text = json.dumps(facts, sort_keys=True, default=lambda value: np.asarray(value).tolist())
    return hashlib.sha256(text.encode()).hexdigest()


def fingerprint(model: Decoder, *, any_layout: bool = False) -> str:
    """With `any_layout`, packed weights count only by their types, since their words depend on the backend.

    Of an edit, all counts but its function.
    """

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
    steering = model.routing.counts(model.config), model.routing.steering, model.routing.replay
    edits = [[edit.point, edit.layers, *map(describe, jax.tree.leaves(edit))] for edit in model.edits]
    return digest([unusual_fields(model.config), weights, steering, numerics, edits])
