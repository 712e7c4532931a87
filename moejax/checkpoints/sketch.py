"""Which model an adapter or an imatrix was made for, in a form that every quantization of that model fits.

A sketch has a few random projections of a sample of each tensor: the first rows of each matrix, in up to eight of
its experts; and every row of a router, which tells one pruning from another. Projections keep distances, so two
models are one if each tensor's are no further apart than rounding to their types could have moved them.
"""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.live import live_tensors
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.decoder import Decoder
from moejax.models.family import weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant import LowRank
from moejax.quant.packed import FLOAT_TYPES, stored_bytes
from moejax.roles import WeightName
from moejax.settings import Settings, parse_json

GGUF_KEY, FILE_NAME = "moejax.base_model", "moejax_base_model.json"
_FORMAT_VERSION = 1
_ROWS, _EXPERTS = 4, 8
_PROJECTIONS, _PROJECTIONS_OF_A_ROUTER_ROW = 64, 8
# Relative distances. Unrelated values are 1.41 apart.
_FLOAT_TOLERANCE = 0.01  # four times what rounding to bfloat16 gives
_LEAST_PACKED_TOLERANCE, _MOST_PACKED_TOLERANCE = 0.2, 1.1
_ROUTER_TOLERANCE = 0.35


def tolerance_of(type_name: str) -> float:
    """Returns how far rounding to this type may move a tensor, relative to its length.

    A packed type gets about five times its usual error, since quantizers differ. A fine type may hold what a
    coarser one has rounded, so none gets less than twice the error of four bits.
    """
    if type_name in FLOAT_TYPES:
        return _FLOAT_TOLERANCE
    bits = 8 * stored_bytes(type_name, [256]) / 256
    return min(max(10 * 2**-bits, _LEAST_PACKED_TOLERANCE), _MOST_PACKED_TOLERANCE)


def rows_differ(first: Float32[np.ndarray, "rows columns"], second: np.ndarray, tolerance: float) -> bool:
    """Whether any row has moved by more than this share of its length, or of the usual length if that is more."""
    if first.shape != second.shape:
        return True
    lengths = np.maximum(np.linalg.norm(first, axis=1), np.linalg.norm(second, axis=1))
    allowed = tolerance * np.maximum(lengths, np.sqrt(np.mean(lengths**2)))
    return bool((np.linalg.norm(first - second, axis=1) > allowed).any())


class _Projected(NamedTuple):
    values: Float32[np.ndarray, "rows projections"]
    tolerance: float


@dataclass(frozen=True)
class Sketch:
    tensors: Mapping[str, _Projected]  # by GGUF's names

    def difference(self, other: "Sketch") -> str | None:
        """Names the first tensor that is in both sketches and differs, if there is one."""
        for label, own in self.tensors.items():
            if (theirs := other.tensors.get(label)) and rows_differ(
                own.values, theirs.values, max(own.tolerance, theirs.tolerance)
            ):
                return label
        return None

    def to_json(self) -> str:
        tensors = {
            label: {
                "rows": len(values),
                "tolerance": tolerance,
                "values": base64.b64encode(values.astype("<f4").tobytes()).decode(),
            }
            for label, (values, tolerance) in self.tensors.items()
        }
        return json.dumps({"format_version": _FORMAT_VERSION, "tensors": tensors})

    @classmethod
    def from_json(cls, origin: Path, text: str) -> "Sketch":
        stored = parse_json(origin, text)
        stored.require_version(_FORMAT_VERSION)
        tensors = stored.table("tensors")
        return cls({label: _read_projected(tensors.table(label)) for label in tensors.values})

    @classmethod
    def in_gguf(cls, settings: Settings) -> "Sketch | None":
        """Reads the sketch in a GGUF file's metadata. Files from other tools have none."""
        text = settings.get(GGUF_KEY, str, None)
        return cls.from_json(settings.path, text) if text else None


def _read_projected(entry: Settings) -> _Projected:
    try:
        values = np.frombuffer(base64.b64decode(entry.get("values", str)), "<f4").reshape(entry.get("rows", int), -1)
    except ValueError:
        raise entry.error("values", "is damaged") from None
    return _Projected(values, entry.get("tolerance", float))


@lru_cache(maxsize=32)
def _signs(count: int) -> Float32[np.ndarray, " count"]:
    return np.random.RandomState(0).choice(np.float32([-1, 1]), count)  # the one stream that NumPy promises to keep


def _projected(rows: Float32[np.ndarray, "rows columns"], count: int) -> Float32[np.ndarray, "rows count"]:
    """A count sketch: with random signs, every `count`-th value is added up."""
    padded = np.pad(rows * _signs(rows.shape[1]), ((0, 0), (0, -rows.shape[1] % count)))
    return padded.reshape(len(rows), -1, count).sum(axis=1)


def _sample(tensor: StoredTensor, rows: int, update: LowRank | None) -> Float32[np.ndarray, "rows columns"]:
    if len(tensor.shape) == 1:
        return np.asarray(tensor.read(), np.float32)[None]
    parts = []
    for matrix in np.unique(np.linspace(0, math.prod(tensor.shape[:-2]) - 1, _EXPERTS, dtype=int)).tolist():
        values = tensor.float_rows(matrix, range(rows))
        if update:
            a, b = (factor.reshape(-1, *factor.shape[-2:])[matrix] for factor in (update.a, update.b))
            values = values + np.float32(update.scale) * np.asarray(b[:rows] @ a)
        parts.append(values)
    return np.concatenate(parts)


def _sketch(
    config: ModelConfig, tensors: Mapping[WeightName, StoredTensor], adapter: Mapping[WeightName, LowRank]
) -> Sketch:
    found = {}
    for name, shape in weight_shapes(config).items():
        if name not in tensors:  # a swapped module has dropped it
            continue
        tensor, role = tensors[name], name[1]
        tolerance = tolerance_of(tensor.type_name)
        if role.endswith("router"):  # MLX packs them, and a model in memory no longer shows that
            tolerance = max(tolerance, _ROUTER_TOLERANCE)
        if role == "router":
            values = _projected(_sample(tensor, shape[0], adapter.get(name)), _PROJECTIONS_OF_A_ROUTER_ROW)
        else:
            rows = min(_ROWS, (1, *shape)[-2])
            values = _projected(_sample(tensor, rows, adapter.get(name)).reshape(1, -1), _PROJECTIONS)
        found[label_of(config, name, shape)] = _Projected(values, tolerance)
    return Sketch(found)


def sketch_of_checkpoint(checkpoint: Checkpoint, adapter: Mapping[WeightName, LowRank] | None = None) -> Sketch:
    """An `adapter` is merged in."""
    return _sketch(checkpoint.config, checkpoint.tensors, adapter or {})


def sketch_of_model(model: Decoder, adapter: Mapping[WeightName, LowRank] | None = None) -> Sketch:
    """Leaves out the model's own adapter, and merges in the given one. In a job, every process calls this."""
    return _sketch(model.config, live_tensors(model, first_rows=_ROWS), adapter or {})
