"""Measuring importance: the mean square of each weight's inputs over a text, and for an expert over its own tokens."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.imatrix_file import Entry, Imatrix
from moejax.checkpoints.live import live_adapter
from moejax.checkpoints.sketch import sketch_of_model
from moejax.decoder.building import custom_modules
from moejax.errors import MoejaxError
from moejax.inference.runner import Runner
from moejax.models.family import require_stock, weight_shapes
from moejax.nn.batch import Batch
from moejax.nn.context import Observer
from moejax.nn.points import noted_inputs
from moejax.progress import progress
from moejax.roles import MIXER_INPUTS, MIXER_OUTPUTS


def _squared_inputs(activations: dict[str, Array], batch: Batch) -> dict[tuple[str, ...], tuple[Array, Array]]:
    """Sums and counts, by the roles that share an input in any layer that has them."""

    def squares(x: Array) -> Array:
        real = jnp.expand_dims(batch.mask, tuple(range(batch.mask.ndim, x.ndim)))
        return jnp.where(real, jnp.square(x.astype(jnp.float32)), 0)

    def dense(x: Array) -> tuple[Array, Array]:
        return squares(x).sum(axis=(0, 1))[None], batch.mask.sum()[None]

    def by_expert(chosen: Array, x: Array) -> Array:
        # As a plain product of matrices, so that XLA transposes the small operand and not the large one.
        return jnp.matmul(lax.collapse(chosen, 0, -1).T, lax.collapse(squares(x), 0, -1), precision="highest")

    x = activations["mlp_in"]
    found = {MIXER_INPUTS: dense(activations["mixer_in"]), MIXER_OUTPUTS: dense(activations["mixer_hidden"])}
    found |= {roles: dense(inputs) for roles, inputs in noted_inputs(activations).items()}
    if "expert_ids" not in activations:
        return found | {("gate", "up"): dense(x), ("down",): dense(activations["dense_hidden"])}
    if "shared_out" in activations:
        found[("shared_down",)] = dense(activations["dense_hidden"])
    chosen = (
        jax.nn.one_hot(activations["expert_ids"], activations["router_logits"].shape[-1]) * batch.mask[..., None, None]
    )
    counts = chosen.sum(axis=(0, 1, 2))
    return found | {
        ("router", "shared_router", "shared_gate", "shared_up"): dense(x),
        ("gate", "up"): (by_expert(chosen.sum(axis=2), x), counts),
        ("down",): (by_expert(chosen, activations["expert_hidden"]), counts),
    }


def measure_importance(runner: Runner, chunks: list[Int[np.ndarray, " tokens"]], dataset: str) -> Imatrix:
    require_stock("an imatrix", runner.model.config, custom_modules(runner.model))
    totals: Any = None
    for chunk in progress(chunks, desc="Measuring", unit="chunk"):
        for step in runner.observe(runner.check_ids(chunk, "a chunk"), Observer(_squared_inputs, opens_experts=True)):
            fresh = jax.tree.map(lambda array: np.asarray(array, float), step.observations)
            totals = fresh if totals is None else jax.tree.map(np.add, totals, fresh)
    entries, config = {}, runner.model.config
    by_name = {
        (layer, role): own for layer, found in enumerate(totals) for roles, own in found.items() for role in roles
    }
    for name, shape in weight_shapes(config).items():
        if name in by_name:
            label = label_of(config, name, shape)
            entries[label] = Entry(*by_name[name])
            if not np.isfinite(entries[label].sums).all():
                raise MoejaxError(f"the inputs of {label} are not finite; the model's weights may be damaged")
    base = sketch_of_model(runner.model, live_adapter(runner.model))
    return Imatrix(entries, len(chunks), len(chunks[0]), (dataset,), base)
