"""MLX: each row is a little-endian stream of codes, beside planes of scales and, in affine mode, of biases."""

import re
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moejax.checkpoints.schemes.codes import float4_matrices
from moejax.checkpoints.schemes.method import Joined, Scheme, require_plane, require_understood, scaled
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool, warn_of_activations
from moejax.checkpoints.tensors.views import Changed
from moejax.quant import FORMATS
from moejax.quant.blocks import Number
from moejax.quant.formats import AFFINE_BITS, GROUPS, grouped_name
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings

_GLOBAL_SCALE_UNIT = 1 / (448 * 6)  # the largest E4M3 times the largest E2M1


class _Packing(NamedTuple):
    mode: str
    bits: int
    group_size: int

    def __str__(self) -> str:
        return f"{self.bits} bits in groups of {self.group_size} ({self.mode})"


# What each mode defaults to. Only affine has any choice.
_MODES = {
    mode: _Packing(mode, bits, group)
    for mode, bits, group in [("affine", 4, 64), ("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)]
}
_FLOAT_PACKINGS = [packing for packing in _MODES.values() if packing.mode != "affine"]
_POSSIBLE = (
    f"MLX has {', '.join(map(str, AFFINE_BITS))} bits in groups of {', '.join(map(str, GROUPS))} with float "
    f"scales, and with U8 scales {', '.join(map(str, _FLOAT_PACKINGS))}"
)


@dataclass(frozen=True)
class _Blocks(Joined):
    def _fields(self, matrix: int, rows: range, blocks: range) -> list[np.ndarray]:
        (codes, *others), block = self.sources, FORMATS[self.type_name]
        stream = codes.window(matrix, rows, scaled(blocks, block.block_size * block.code_bits // 32))
        floats = [plane.window(matrix, rows, scaled(blocks, block.scales.count)) for plane in others]
        return [stream, *floats]


def _solve(weight: StoredTensor, scales: StoredTensor, columns: int) -> _Packing:
    bits, group = 32 * weight.shape[-1] / columns, columns / max(1, scales.shape[-1])
    if scales.type_name == "U8":
        packings = _FLOAT_PACKINGS
    else:
        packings = [_Packing("affine", width, size) for width in AFFINE_BITS for size in GROUPS]
    for packing in packings:
        if (packing.bits, packing.group_size) == (bits, group):
            return packing
    raise weight.error(
        f"has shape {weight.shape} and its scales {scales.shape}, which for the {columns} columns that the settings "
        f"give means {bits:g} bits in groups of {group:g}; {_POSSIBLE}"
    )


def _stated(settings: Settings) -> _Packing:
    usual = settings.look_up("mode", _MODES, "affine")
    return _Packing(
        usual.mode, settings.get("bits", int, usual.bits), settings.get("group_size", int, usual.group_size)
    )


def _refuse_unknown_keys(settings: Settings) -> None:
    """Beside the default packing, the table has modules by name: true, false, or a packing of their own."""
    tables = [key for key, value in settings.values.items() if isinstance(value, dict)]
    switches = [key for key, value in settings.values.items() if value is True and ("." in key or key == "lm_head")]
    require_understood(settings, {"quant_method", *_Packing._fields, *tables, *switches})
    for key in tables:
        require_understood(settings.table(key), {*_Packing._fields, "global_scale", "quantize_input"})


class MLX(Scheme):
    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        _refuse_unknown_keys(settings)
        self._default = _stated(settings)
        self._unlisted: dict[str, _Packing] = {}

    def _check_against_config(self, weight: StoredTensor, packing: _Packing) -> None:
        """Like mlx-lm, we follow the shapes of a module that the config does not list, unless they are ambiguous."""
        module = weight.name.removesuffix(".weight")
        key = module if module in self.settings.values else re.sub(r"experts\.\d+", "switch_mlp", module)
        if (listed := self.settings.values.get(key)) is False:
            raise weight.error(f"holds {packing}, where {self.settings.path.name} says that it is not quantized")
        stated = self._default if listed is None or listed is True else _stated(self.settings.table(key))
        if isinstance(listed, dict) and listed.get("global_scale") and f"{module}.global_scale" not in self.pool:
            raise weight.error(f"has no global_scale beside it, where {self.settings.path.name} gives it one")
        if packing == stated:
            return
        # Then these are also the shapes of a matrix that is packed as stated, but has the wrong width.
        ambiguous = packing.mode == stated.mode and packing.bits * packing.group_size == stated.bits * stated.group_size
        if listed or ambiguous:
            doubt = "; or else it has the wrong number of columns" if ambiguous else ""
            raise weight.error(
                f"has shape {weight.shape}, which with its scales means {packing}, where {self.settings.path.name} "
                f"gives {stated}{doubt}"
            )
        self._unlisted[module] = packing

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        weight, stem = self.pool.take(name), name.removesuffix("weight")
        if weight.type_name in FLOAT_TYPES and f"{stem}scales" not in self.pool:
            return super().matrices(name, columns, transposed)
        require_plane(weight, ["U32"], weight.shape or (1,), weight)
        scales = self.pool.take(f"{stem}scales", f"{name} is {weight.type_name}, and needs its scales")
        require_plane(scales, [*FLOAT_TYPES, "U8"], (*weight.shape[:-1], *(scales.shape[-1:] or [1])), weight)
        packing, planes = _solve(weight, scales, columns), [weight, scales]
        self._check_against_config(weight, packing)
        type_name = packing.mode.upper()
        if packing.mode.endswith("fp4"):
            multipliers = None
            if packing.mode == "nvfp4" and f"{stem}global_scale" in self.pool:
                stored = self.pool.take_multipliers(f"{stem}global_scale", weight.shape)
                multipliers = Changed.of(stored, "F32", lambda scales: scales.astype(np.float32) * _GLOBAL_SCALE_UNIT)
            return float4_matrices(type_name, weight, scales, columns, multipliers)
        if packing.mode == "affine":
            planes.append(self.pool.take(f"{stem}biases", f"{name} holds {packing}, and needs its biases"))
            require_plane(planes[2], [scales.type_name], scales.shape, scales)
            type_name = grouped_name("AFFINE", packing.bits, packing.group_size, Number[scales.type_name])
        return _Blocks(name, type_name, (*weight.shape[:-1], columns), tuple(planes))

    def report(self) -> None:
        if any(isinstance(own, dict) and own.get("quantize_input") for own in self.settings.values.values()):
            warn_of_activations(self.pool.origin, ["quantize_input"])
        if self._unlisted:
            module, packing = next(iter(self._unlisted.items()))
            warnings.warn(
                f"{self.settings.path} gives {self._default}, but {len(self._unlisted)} modules that it does not list "
                f"differ, and are read by their shapes: {module} holds {packing}",
                stacklevel=2,
            )
