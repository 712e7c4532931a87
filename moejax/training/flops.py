"""A step's model FLOPs, as PaLM's paper counts them: what the mathematics needs, and nothing that is worked out twice.

A weight takes two operations for each token on the way forward, two on the way back, and two more if it is trained.
Sampling, and the passes through a teacher or a reference, are not counted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moejax.nn.config import ModelConfig
from moejax.roles import Shape, WeightName, is_matrix
from moejax.training.batches import Examples, real_tokens, scored_tokens


class Flops(NamedTuple):
    per_token: float
    per_scored_token: float  # the head's
    per_attended_key: float  # of each query

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        shapes: Mapping[WeightName, Shape],
        trained: Mapping[WeightName, int],
        top_k: Sequence[int],
    ) -> "Flops":
        """`trained` has the rank of each adapter, or 0 if the weight is trained. `top_k` is by sparse layer."""
        chosen, in_layers, in_head = dict(zip(config.sparse_layers, top_k, strict=True)), 0.0, 0.0
        for (layer, role), shape in shapes.items():
            if not is_matrix(role) or (role == "embedding" and not config.tied_embeddings):
                continue
            rank, size = trained.get((layer, role)), math.prod(shape[-2:])
            each = 6 * size if rank == 0 else 4 * size + 6 * (rank or 0) * sum(shape[-2:])
            if layer is None:
                in_head += each
            else:
                in_layers += each * (chosen[layer] if len(shape) == 3 else 1)
        recurrent = len(config.delta.layers) if config.delta else 0
        if delta := config.delta:  # a token reads its memory twice and writes it once
            in_layers += 18 * recurrent * delta.value_head_count * delta.key_size * delta.value_size
        return cls(in_layers, in_head, 12 * (config.layer_count - recurrent) * config.head_count * config.head_size)

    def in_step(self, batches: Sequence[Examples]) -> float:
        keys = 0
        for batch in (examples.batch for examples in batches):
            places = np.arange(batch.ordered_shape[1])
            firsts = 0 if batch.packing is None else np.asarray(batch.packing.firsts)
            keys += int(((places - firsts + 1) * (places < np.asarray(batch.stops)[:, None])).sum())
        of_weights = self.per_token * real_tokens(batches) + self.per_scored_token * scored_tokens(batches)
        return of_weights + self.per_attended_key * keys
