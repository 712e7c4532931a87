"""The draft head of Qwen3-Next and Qwen3.5, also called multi-token prediction (MTP).

It is a model of one layer with attention. From the main model's normed output at place t, and the token at t + 1, it
predicts the token at t + 2. It shares that model's table of embeddings and its `lm_head`.
"""

import jax.numpy as jnp

from moejax import nn
from moejax.models.qwen3_next import Qwen3NextModel
from moejax.nn.batch import Batch
from moejax.nn.block import Hidden
from moejax.nn.config import ModelConfig


class DraftHeadModel(Qwen3NextModel):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.pre_fc_norm_embedding = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.pre_fc_norm_hidden = nn.RMSNorm(config.hidden_size, config.norm_epsilon)
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size)

    def start(self, batch: Batch) -> tuple[Hidden, Batch]:
        """The batch's `embeddings` are the main model's outputs. Its positions are those of text."""
        outputs = batch.embeddings
        assert outputs is not None
        embedded, batch = super().start(batch._replace(embeddings=None, position_ids=None))
        both = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(jnp.asarray(outputs))
        return self.fc(jnp.concatenate(both, axis=-1)), batch
