"""Float weights that some format holds in other tensors than we do, where no run of bytes is the same in both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Elements
from moejax.nn.config import ModelConfig
from moejax.quant.packed import FLOAT_TYPES

_latest: list[Any] = [(None, 0, None)]  # a tensor, a matrix's number, and its values. Readers take one in many pieces


@dataclass(frozen=True)
class _Computed(Elements):
    """If it is a stack, each matrix is a function of the same one of its sources. Otherwise, of all that they hold."""

    function: Callable[..., np.ndarray]
    by_matrix: bool = False

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        number = matrix if self.by_matrix else 0
        tensor, known, values = _latest[0]
        if tensor is not self or known != number:
            values = self.function(*(self._operand(source, matrix) for source in self.sources))
            _latest[0] = self, number, values
        matrices = values.reshape(-1, *self.shape[-2:])
        return matrices[matrix - number, rows.start : rows.stop, columns.start : columns.stop]

    def _operand(self, source: StoredTensor, matrix: int) -> np.ndarray:
        rows, matrices = range(source.shape[-2]), range(math.prod(source.shape[:-2]))
        if self.by_matrix:
            return source.float_rows(matrix, rows)
        return np.stack([source.float_rows(each, rows) for each in matrices]).reshape(source.shape)


def _computed(shape: tuple[int, ...], function: Callable[..., Any], *sources: StoredTensor) -> StoredTensor:
    """A packed source gives float16, which has far more bits than the source."""
    types = {source.type_name if source.type_name in FLOAT_TYPES else "F16" for source in sources}
    return _Computed(sources[0].name, types.pop() if len(types) == 1 else "F32", shape, sources, function)


# GGUF has latent attention's `kv_b_proj` as two stacks by head, and the keys' is transposed.


def _part_shapes(config: ModelConfig) -> list[tuple[int, int, int]]:
    assert config.latents
    heads, size = config.head_count, config.latents.size
    return [(heads, size, config.head_size - config._rotary_size), (heads, config.latents.value_size, size)]


def joined_latent_parts(config: ModelConfig, keys: StoredTensor, values: StoredTensor) -> StoredTensor:
    for part, expected in zip((keys, values), _part_shapes(config), strict=True):
        if part.shape != expected:
            raise part.error(f"has shape {part.shape}, where the settings give {expected}")
    shape = (keys.shape[0] * (keys.shape[2] + values.shape[1]), values.shape[2])
    return _computed(shape, lambda k, v: np.concatenate([k.swapaxes(1, 2), v], axis=1), keys, values)


def latent_parts(config: ModelConfig, joined: StoredTensor) -> list[StoredTensor]:
    of_keys, of_values = _part_shapes(config)
    by_head, unrotated = (config.head_count, -1, joined.shape[-1]), of_keys[2]
    return [
        _computed(of_keys, lambda both: both.reshape(by_head)[:, :unrotated].swapaxes(1, 2), joined),
        _computed(of_values, lambda both: both.reshape(by_head)[:, unrotated:], joined),
    ]


# gpt-oss is published with its experts transposed, and with gate and up taking turns.


def every_other_column(both: StoredTensor, first: int) -> StoredTensor:
    if len(both.shape) != 2 or both.shape[1] % 2:
        raise both.error(f"has shape {both.shape}, where each expert needs a row of gate's and up's biases in turn")
    return _computed((both.shape[0], both.shape[1] // 2), lambda values: values[:, first::2], both)


def in_turns(*tensors: StoredTensor) -> StoredTensor:
    """Interleaves the columns of biases, or of stacks, whose matrices are transposed first."""
    shape, is_stack = tensors[0].shape, len(tensors[0].shape) == 3

    def interleaved(*matrices: np.ndarray) -> np.ndarray:
        return np.stack([matrix.T if is_stack else matrix for matrix in matrices], axis=-1)

    *leading, columns = (shape[0], shape[2], shape[1]) if is_stack else shape
    return _Computed(tensors[0].name, "F32", (*leading, len(tensors) * columns), tensors, interleaved, is_stack)
