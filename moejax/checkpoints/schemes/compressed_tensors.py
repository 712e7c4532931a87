"""compressed-tensors, which llm-compressor writes: groups of modules, each in integers, FP8 or NVFP4."""

from typing import NamedTuple

import numpy as np

from moejax.checkpoints.schemes.codes import (
    Groups,
    ZeroPoints,
    float8_matrices,
    group_width,
    integer_matrix,
    nvfp4_matrix,
    require_whole_blocks,
)
from moejax.checkpoints.schemes.method import WHOLE, Method, Tile, by_targets, require_plane, require_understood
from moejax.checkpoints.tensors.stored import StoredTensor, TensorPool
from moejax.checkpoints.tensors.views import Changed
from moejax.quant.formats import INTEGER_BITS
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings

_IN_WORDS, _NVFP4 = "pack-quantized", "nvfp4-pack-quantized"
_BITS = {  # by format and type
    _IN_WORDS: {"int": INTEGER_BITS},
    "int-quantized": {"int": INTEGER_BITS},
    "float-quantized": {"float": (8,)},
    "naive-quantized": {"int": INTEGER_BITS, "float": (8,)},
    _NVFP4: {"float": (4,)},
}
_ACTIVATIONS = "input_activations", "output_activations"
_WEIGHT_KEYS = (
    "num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder",
    "scale_dtype", "zp_dtype", "observer", "observer_kwargs",
)  # fmt: skip
_FOLDED_INTO_WEIGHTS = "weight_input", "weight_output"


class _Packing(NamedTuple):
    format: str
    is_float: bool
    bits: int
    tile: Tile
    symmetric: bool
    reordered: bool


def _tile(weights: Settings, is_float: bool) -> Tile:
    size = weights.get("group_size", int, 0)
    usual = {0: "tensor", -1: "channel"}.get(size, "group")
    strategy = weights.choice("strategy", ["tensor", "channel", "group", "tensor_group", "block"], usual)
    if strategy == "tensor":
        return Tile(WHOLE, WHOLE)
    if strategy == "channel":
        return Tile(1, WHOLE)
    if strategy == "block":
        tile = Tile.stated(weights, "block_structure")
        return tile if is_float else tile._replace(columns=group_width(weights, "block_structure", tile.columns))
    return Tile(1, min(size, WHOLE) if is_float and size > 0 else group_width(weights, "group_size", size))


def _packing(settings: Settings, group: Settings) -> _Packing:
    source, weights = group if group.get("format", str, "") else settings, group.table("weights")
    widths = weights.look_up("type", source.look_up("format", _BITS), "int")
    require_understood(weights, _WEIGHT_KEYS)
    stored_as, is_float = source.get("format", str), weights.get("type", str, "int") == "float"
    bits, symmetric = weights.choice("num_bits", widths, 8), weights.get("symmetric", bool, True)
    if (order := weights.values.get("actorder")) not in (None, False, True, "weight", "static", "group", "dynamic"):
        raise weights.error("actorder", f"is {order!r:.60}; moejax supports weight and group")
    reordered = order in (True, "group", "dynamic")
    if is_float and (reordered or not symmetric):
        key = "actorder" if reordered else "symmetric"
        raise weights.error(key, f"is {weights.values[key]}, which moejax supports only for integers")
    if stored_as == _NVFP4:
        weights.choice("group_size", [16])
    return _Packing(stored_as, is_float, bits, _tile(weights, is_float), symmetric, reordered)


def _refuse_changes_at_run_time(settings: Settings) -> None:
    if settings.get("sparsity_config", dict, {}):
        settings.table("sparsity_config").choice("format", ["dense"])
    if settings.get("transform_config", dict, {}):
        transforms = settings.table("transform_config").table("config_groups")
        for name in transforms.values:
            for place in transforms.table(name).tables("apply"):
                place.choice("location", _FOLDED_INTO_WEIGHTS)


def _unsigned(plane: StoredTensor, bits: int) -> StoredTensor:
    return Changed.of(plane, "U8", lambda signed: signed.view(np.uint8) + 2 ** (bits - 1))


class CompressedTensors(Method):
    KEYS = (
        "config_groups", "format", "ignore", "kv_cache_scheme", "sparsity_config", "transform_config",
        "quantization_status", "global_compression_ratio", "version",
    )  # fmt: skip

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        _refuse_changes_at_run_time(settings)
        self.note_activations(settings, "kv_cache_scheme")
        targets: dict[str, _Packing] = {}
        for name in settings.get("config_groups", dict, {}):
            group = settings.table("config_groups").table(name)
            require_understood(group, {"targets", "weights", "format", *_ACTIVATIONS})
            self.note_activations(group, *_ACTIVATIONS)
            if group.get("weights", dict, {}):
                targets |= dict.fromkeys(group.get_list("targets", str), _packing(settings, group))
        self._packings = by_targets(settings, "config_groups", targets, self.modules)
        ignored = dict.fromkeys(settings.get_list("ignore", str, []))
        self.leave_out("ignore", by_targets(settings, "ignore", ignored, self.modules))

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        if not (packing := self._packings.get(module)):
            raise self.settings.error("config_groups", f"has no target for {module}, which has no float weight")
        if not packing.is_float:
            return self._integers(module, columns, packing)
        if packing.format != _NVFP4:
            return float8_matrices(self.plane(module, "weight"), self.plane(module, "weight_scale"), packing.tile)
        divisor = self.pool.take_multipliers(f"{module}.weight_global_scale", ())
        multiplier = Changed.of(divisor, "F32", lambda values: 1 / values.astype(np.float32))
        return nvfp4_matrix(
            self.plane(module, "weight_packed"), self.plane(module, "weight_scale"), columns, multiplier
        )

    def _integers(self, module: str, columns: int, packing: _Packing) -> StoredTensor:
        """Outside words, a code of any width has a signed byte."""
        in_words, tile = packing.format == _IN_WORDS, packing.tile
        codes, bits = self.plane(module, "weight_packed" if in_words else "weight"), packing.bits if in_words else 8
        rows = codes.shape[0] if codes.shape else 1
        shape = rows, columns
        require_whole_blocks(codes, columns)
        require_plane(codes, ["I32" if in_words else "I8"], (rows, columns * bits // 32) if in_words else shape, codes)
        if in_words and f"{module}.weight_shape" in self.pool:
            require_plane(self.plane(module, "weight_shape"), ["I64", "I32"], (2,), codes)
        scales = tile.checked(self.plane(module, "weight_scale"), FLOAT_TYPES, shape, codes)
        zeros: StoredTensor | None = None
        if not packing.symmetric or f"{module}.weight_zero_point" in self.pool:
            if (points := self.plane(module, "weight_zero_point")).type_name == "I32" and in_words and tile.rows == 1:
                require_plane(points, ["I32"], (-(-rows * bits // 32), scales.shape[1]), codes)
                zeros = ZeroPoints.of(points, rows, bits)
            else:
                zeros = _unsigned(tile.checked(points, ["I8"], shape, codes), bits)
        groups = None
        if packing.reordered or f"{module}.weight_g_idx" in self.pool:
            groups = Groups(self.plane(module, "weight_g_idx"), "" if packing.reordered else "actorder")
        return integer_matrix(codes if in_words else _unsigned(codes, bits), scales, zeros, bits, tile, groups)
