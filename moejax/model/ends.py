"""All that comes before the layers and after them."""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Float32, Int

from moejax.jax_settings import numpy_rules
from moejax.model.inputs import Overlay
from moejax.model.parts import RMSNorm, Setup, Weights, project
from moejax.model.variables import hold, values_of
from moejax.quant import AnyWeight


class Ends(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights) -> None:
        self.setup = setup
        self.embedding = hold(weights["embedding"])
        self.norm = RMSNorm(setup, weights, "norm")
        self.head = None if setup.config.tied_embeddings else hold(weights["head"])

    def weights(self) -> dict[str, AnyWeight]:
        return values_of(embedding=self.embedding, head=self.head) | self.norm.weights()

    @numpy_rules()
    def embed(self, ids: Int[Array, "*tokens"]) -> Float32[Array, "*tokens hidden"]:
        rows = self.setup.partition.embed(self.embedding.get_value(), ids)
        return jnp.where(((ids >= 0) & (ids < self.setup.config.vocabulary_size))[..., None], rows, jnp.nan)

    def enter(
        self, embeddings: Float[Array, "*tokens hidden"], overlay: Overlay | None = None
    ) -> Float32[Array, "*tokens hidden"]:
        """The start of the residual stream."""
        if overlay:
            embeddings = jnp.where(overlay.modality[..., None] > 0, overlay.features[0], embeddings)
        return embeddings.astype(jnp.float32) * self.setup.config.embedding_scale

    @numpy_rules()
    def logits(self, hidden: Float32[Array, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        config, head = self.setup.config, {"embedding": self.embedding} if self.head is None else {"head": self.head}
        (logits,) = project(self.setup, self.norm(hidden) / config.logit_divisor, **head)
        return logits[..., : config.vocabulary_size]  # a mesh may pad the vocabulary
