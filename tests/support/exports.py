"""Models and adapters for the tests of exporting."""

from dataclasses import replace

import numpy as np

from moejax.checkpoints.live import with_adapter
from moejax.models.family import weight_shapes
from moejax.quant import LowRank
from moejax.roles import is_matrix

# As lopsided as the models that it shrinks.
SMALL = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 48, "moe_intermediate_size": 48}


def strided(rng, shape):
    """In the reverse of row order, and with gaps."""
    return (0.05 * rng.standard_normal((*shape[::-1], 2), np.float32))[..., 0].T


def with_random_adapter(lm, chosen=lambda layer, role: True):
    """And the adapter. Ranks and scales differ by layer and role, and a router's is as `finetune` leaves it."""
    rng, adapter = np.random.default_rng(3), {}
    for index, ((layer, role), shape) in enumerate(weight_shapes(lm.config).items()):
        if is_matrix(role) and chosen(layer, role):
            (*experts, rows, columns), rank = shape, 2 + index % 3
            a, b = strided(rng, (*experts, rank, columns)), strided(rng, (*experts, rows, rank))
            whole = role == "router" and LowRank(strided(rng, shape), np.eye(rows, dtype=np.float32), 1.0)
            adapter[layer, role] = whole or LowRank(a, b, 1.5 + index % 2)
    return replace(lm, model=with_adapter(lm.model, adapter)), adapter
