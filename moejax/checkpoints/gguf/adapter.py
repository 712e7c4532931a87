"""LoRA adapters, in llama.cpp's GGUF form."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from moejax.checkpoints.checkpoint import Adapter, factor_values
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.model import interleaved_order
from moejax.checkpoints.gguf.names import family_in_gguf, tensor_name
from moejax.checkpoints.gguf.writer import typed, write_arrays
from moejax.checkpoints.sketch import GGUF_KEY, Sketch
from moejax.checkpoints.tensors.stored import TensorPool
from moejax.errors import CheckpointError
from moejax.models.family import weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant import LowRank
from moejax.roles import is_matrix
from moejax.settings import printable

_OWN_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix")
_DESCRIPTIONS = ("general.", "moejax.", "split.", "tokenizer.", "training.")  # of the file or of its base


def _row_order(config: ModelConfig, role: str, rows: int) -> np.ndarray:
    order = interleaved_order(family_in_gguf(config), role, rows, config.head_size)
    return np.arange(rows) if order is None else order


def _as_trained(router: LowRank) -> LowRank:
    """A router is trained with the identity as `b`. A file folds alpha into that, which would round differently."""
    identity, folded = np.eye(len(router.b), dtype=np.float32), float(router.b[0, 0])
    if np.array_equal(router.b, folded * identity) and math.isclose(folded * router.scale, 1, rel_tol=1e-6):
        return replace(router, b=identity, scale=1.0)  # type: ignore[arg-type]
    return router


def read_adapter(path: Path, config: ModelConfig) -> Adapter:
    settings, tensors = read_gguf(path)
    if settings.get("general.type", str, "model") != "adapter":
        raise CheckpointError(f"{path} is not a LoRA adapter: its general.type is not 'adapter'")
    settings.choice("adapter.type", ["lora"])
    if (found := settings.get("general.architecture", str)) != (own := family_in_gguf(config).name):
        raise settings.error("general.architecture", f"is {found!r:.60}, and the model's is {own}")
    if not np.isfinite(alpha := settings.get("adapter.lora.alpha", float, 0)):
        raise settings.error("adapter.lora.alpha", f"is {alpha}")
    for key in settings.values:
        if key not in _OWN_KEYS and not key.startswith((*_DESCRIPTIONS, f"{own}.")):
            raise settings.error(printable(key), "is not supported, and the adapter might act differently without it")
    if norm := next((tensor for tensor in tensors if tensor.name.endswith("_norm.weight")), None):
        raise norm.error("would replace a norm of the model, which an adapter cannot do; merge it into the model")
    pool, adapter = TensorPool(path, tensors), {}
    matrices = {name: shape for name, shape in weight_shapes(config).items() if is_matrix(name[1])}
    for (layer, role), (*experts, rows, columns) in matrices.items():
        label = tensor_name(layer, role, stacked=bool(experts))
        if f"{label}.lora_a" in pool or f"{label}.lora_b" in pool:
            first, second = pool.take(f"{label}.lora_a"), pool.take(f"{label}.lora_b")
            rank = max((1, *second.shape[-1:]))
            if role == "embedding":
                b, a = factor_values(first, (rows, rank)), factor_values(second, (columns, rank)).T
            else:
                a, b = factor_values(first, (*experts, rank, columns)), factor_values(second, (*experts, rows, rank))
            scale = alpha / rank if alpha else 1.0
            update = LowRank(a, b[..., _row_order(config, role, rows), :], scale)
            adapter[layer, role] = _as_trained(update) if role == "router" else update
    pool.require_all_taken()
    if not adapter:
        raise CheckpointError(f"{path} adapts no weight")
    return adapter


def base_in_gguf(path: Path) -> Sketch | None:
    return Sketch.in_gguf(read_gguf(path)[0])


def write_adapter(
    path: Path, config: ModelConfig, adapter: Adapter, sources: Iterable[Path] = (), base: Sketch | None = None
) -> None:
    """A file has one alpha, the usual one, so any weight with another has the difference folded into its `b`."""
    updates = [update for (_, role), update in adapter.items() if role != "router"] or adapter.values()
    alpha, arrays = float(statistics.mode(update.scale * update.rank for update in updates)), {}
    for (layer, role), update in adapter.items():
        b = update.b[..., np.argsort(_row_order(config, role, update.b.shape[-2])), :]
        b = b * np.float32(update.scale * update.rank / alpha)
        name = tensor_name(layer, role, stacked=b.ndim == 3)
        arrays[f"{name}.lora_a"], arrays[f"{name}.lora_b"] = (b, update.a.T) if role == "embedding" else (update.a, b)
    kind = {"general.architecture": family_in_gguf(config).name, "general.type": "adapter"}
    keys = {"adapter.type": "lora", "adapter.lora.alpha": alpha, GGUF_KEY: base and base.to_json()}
    write_arrays(path, typed(kind | keys), arrays, sources)
