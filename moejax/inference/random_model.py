"""A model of a real shape and mix of types, with random weights, for timing without a checkpoint."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from moejax.kernels import Kernels
from moejax.model import Decoder
from moejax.model.outline import Outline
from moejax.model.weights import first_values
from moejax.parallel import Partition, WeightSpec
from moejax.quant import Weight
from moejax.quant.synthetic import random_weight


def random_model(kernels: Kernels, outline: Outline) -> Decoder:
    """Layers get copies of the same matrices, which spares making 18 GB of them. Each has its own router."""
    # Small outputs keep tokens distinct, and so the routing varied, as in a trained model.
    gains, rng = {"embedding": outline.config.hidden_size**0.5, "output": 0.1, "down": 0.1}, np.random.default_rng(0)
    gains |= {"delta_output": 0.1, "shared_down": 0.1}

    def make(spec: WeightSpec) -> Weight:
        if len(spec.shape) == 1:
            return kernels.place(jnp.asarray(first_values(spec.role, *spec.shape)))
        deviation = gains.get(spec.role, 1) * spec.shape[-1] ** -0.5
        return kernels.place(random_weight(rng, spec.shape, spec.type_name, deviation))

    shared = cache(make)
    weights = {
        name: make(spec) if spec.role == "router" else jax.tree.map(jnp.copy, shared(spec))
        for name, spec in outline.specs.items()
    }
    dtype = jnp.float32 if kernels.target.device.platform == "cpu" else jnp.bfloat16
    return Decoder(outline.config, weights, Partition(kernels), dtype)
