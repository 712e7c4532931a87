"""A hybrid model is held as GGUF has it, since packed columns cannot be moved. This is how transformers differs."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Mapped, Reordered, with_columns
from moejax.models.family import quirks_of
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import DeltaNet
from moejax.roles import ROLES

Order = Int[np.ndarray, " count"]  # for each row or column of ours, which it is of theirs
Change = Callable[[Any], Any]  # of NumPy's arrays or JAX's
CENTRED_NORMS = tuple(role for role in ROLES if role.endswith("norm") and role != "delta_norm")
JOINED = ("delta_channels", "delta_gate")  # in Qwen3-Next's one projection
_INDEX = ("index_query", "index_key")


def _rate(log: Any) -> Any:
    return -log.__array_namespace__().exp(log)


def _log_rate(rate: Any) -> Any:
    return rate.__array_namespace__().log(-rate)


class Form(NamedTuple):
    """What turns one weight from theirs into ours."""

    rows: Order | None = None  # or entries, if it has one axis
    columns: Order | None = None
    values: tuple[Change, Change] | None = None  # and the way back

    @property
    def inverse(self) -> "Form":
        rows, columns = (order if order is None else np.argsort(order) for order in self[:2])
        return Form(rows, columns, self.values and (self.values[1], self.values[0]))

    def of_array(self, array: Any, factor: str = "") -> Any:
        """Converts a weight, or the factor "a" or "b" of its adapter."""
        array = array if self.rows is None or factor == "a" else array[self.rows]
        array = array if self.columns is None or factor == "b" else array[:, self.columns]
        return self.values[0](array) if self.values else array

    def of_tensor(self, tensor: StoredTensor) -> StoredTensor:
        if len(tensor.shape) == 1:
            return Mapped.of(tensor, self.of_array) if self.values or self.rows is not None else tensor
        tensor = tensor if self.rows is None else Reordered.of(tensor, self.rows)
        return tensor if self.columns is None else with_columns(tensor, self.columns)


def _alternating(delta: DeltaNet, size: int) -> Order:
    return np.arange(delta.value_head_count * size).reshape(-1, delta._group, size).swapaxes(0, 1).ravel()


def head_order(config: ModelConfig, role: str) -> Form:
    if not (config.delta and quirks_of(config).alternates_heads and role.startswith("delta")) or role == "delta_norm":
        return Form()
    order, size, cues = partial(_alternating, config.delta), config.delta.value_size, 2 * config.delta._key_width
    if role in ("delta_channels", "delta_filters"):
        return Form(np.append(np.arange(cues), cues + order(size)))
    return Form(columns=order(size)) if role == "delta_output" else Form(order(size if role == "delta_gate" else 1))


def from_published(config: ModelConfig, role: str) -> Form:
    if quirks_of(config).hybrid and role in CENTRED_NORMS:
        return Form(values=(lambda weight: weight + 1, lambda scale: scale - 1))
    return head_order(config, role)._replace(values=(_rate, _log_rate) if role == "delta_rate" else None)


def rows_when_joined(delta: DeltaNet, role: str) -> Order:
    """For each key head, that projection has its query, its key, its values and then their gates."""
    values = delta._group * delta.value_size
    rows = np.arange(delta._channels + delta._value_width).reshape(delta.key_head_count, -1)
    *channels, gates = np.split(rows, np.cumsum([delta.key_size, delta.key_size, values]), axis=1)
    return gates.ravel() if role == "delta_gate" else np.concatenate(channels, axis=None)


def rows_when_fused(config: ModelConfig, role: str, rows: int) -> slice:
    """Locates a stack's `rows` rows in transformers' tensor of a layer's experts. Gate and up share one tensor."""
    if role != "down" and quirks_of(config).interleaves_gate_and_up:
        return slice(int(role == "up"), None, 2)
    return slice(rows, 2 * rows) if role == "up" else slice(rows)


class Home(NamedTuple):
    """The tensor of transformers' that holds a weight."""

    role: str
    shape: tuple[int, ...]
    rows: Order | None = None  # the weight's among its own, if it holds another too
    parts: tuple[str, ...] = ()  # then, the roles that it holds


def home_of(config: ModelConfig, role: str, shape: tuple[int, ...]) -> Home:
    if config.delta and quirks_of(config).joins_projections and role in JOINED:
        rows = config.delta._channels + config.delta._value_width
        return Home("delta_joined", (rows, shape[1]), rows_when_joined(config.delta, role), JOINED)
    if (indexer := config.indexer) and role in _INDEX:
        rows = (indexer.head_count + 1) * indexer.head_size
        own = np.split(np.arange(rows), [rows - indexer.head_size])[_INDEX.index(role)]
        return Home("index_joined", (rows, shape[1]), own, _INDEX)
    return Home(role, (shape[0], 1, shape[1]) if role.endswith("filters") else shape)
