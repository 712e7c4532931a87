"""AWQ and GPTQ: integer codes with a scale and a zero point for each group of columns."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple

import numpy as np

from moejax.checkpoints.schemes.codes import Groups, ZeroPoints, group_width, integer_matrix, require_whole_blocks
from moejax.checkpoints.schemes.method import (
    Method,
    Tile,
    by_parts,
    matched_from_start,
    require_plane,
    require_understood,
    scaled,
)
from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor, TensorPool
from moejax.checkpoints.tensors.views import Changed, Elements, Transposed
from moejax.errors import CheckpointError
from moejax.quant.formats import INTEGER_BITS
from moejax.quant.packed import FLOAT_TYPES
from moejax.settings import Settings, read_json

# What AWQ and GPTQ share: their planes' names, their many harmless keys, and GPTQModel's settings by module.

_HONOURED = (
    "bits", "group_size", "sym", "desc_act", "static_groups", "version", "format", "checkpoint_format", "pack_dtype",
    "data_type", "backend", "modules_to_not_convert", "dynamic", "activation", "method",
)  # fmt: skip
_TOLD_BY_TENSORS = (
    "zero_point", "lm_head", "scale_dtype", "block_name_to_quantize", "modules_in_block_to_quantize",
    "to_quant_block_names", "quant_block_list",
)  # fmt: skip
_OF_THE_RUN = (
    "meta", "provider", "model_name_or_path", "model_file_base_name", "dataset", "tokenizer", "batch_size",
    "model_seqlen", "pad_token_id", "cache_block_outputs", "module_name_preceding_first_block", "true_sequential",
    "damp_percent", "damp_auto_increment", "act_group_aware", "mse", "pack_impl", "autoround_version", "iters", "lr",
    "minmax_lr", "nsamples", "seqlen", "train_bs", "amp", "gradient_accumulate_steps", "low_gpu_mem_usage",
    "enable_minmax_tuning", "enable_quanted_input", "enable_norm_bias_tuning", "enable_alg_ext", "hyb_act",
)  # fmt: skip
_OF_OTHER_KERNELS = (
    "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length", "do_fuse",
    "fuse_max_seq_len", "modules_to_fuse",
)  # fmt: skip
_LAYOUT_KEYS = "checkpoint_format", "format", "version"


class Planes(NamedTuple):
    """A matrix's tensors, checked. They are as in the file, except that `scales` are [rows, groups]."""

    codes: RawTensor
    scales: StoredTensor
    zeros: RawTensor
    bits: int
    tile: Tile


class Grouped(Method):
    KEYS = (*_HONOURED, *_TOLD_BY_TENSORS, *_OF_THE_RUN, *_OF_OTHER_KERNELS)
    NAME: ClassVar[str]
    BITS: ClassVar[tuple[int, ...]]
    LAYOUTS: ClassVar[tuple[str, ...]]  # the usual one first

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings := self._with_own_file(pool, settings))
        self.note_activations(settings, "activation")
        self.leave_out("modules_to_not_convert", by_parts(settings, "modules_to_not_convert", self.modules))
        rules = list(settings.get("dynamic", dict, {}))
        patterns = [rule[2:] if rule.startswith(("+:", "-:")) else rule for rule in rules]
        matched = matched_from_start(settings, "dynamic", patterns, self.modules)
        self.leave_out("dynamic", (module for module, index in matched.items() if rules[index].startswith("-:")))
        changed = [settings.overridden(settings.table("dynamic").table(rule)) for rule in rules]
        self._own_settings = {module: changed[index] for module, index in matched.items()}
        for each in (settings, *changed):
            require_understood(each, {"quant_method", *self.KEYS})
            each.choice("method", [self.NAME], self.NAME)
            each.choice("pack_dtype", ["int32"], "int32")
            each.choice("data_type", ["int"], "int")
            if each.get("backend", str, "").lower() == "llm-awq":
                raise each.error("backend", "is llm-awq, whose layout moejax does not read")
            self._layout(each)
        settings.choice("bits", self.BITS)

    def _with_own_file(self, pool: TensorPool, settings: Settings) -> Settings:
        """GPTQModel's file may have keys that config.json lacks, such as the layout, which no tensor reveals."""
        own = read_json(pool.origin / "quantize_config.json", optional=True)
        require_understood(own, {"quant_method", *self.KEYS})
        layouts = [self._layout(each) for each in (settings, own) if any(map(each.values.get, _LAYOUT_KEYS))]
        if len(set(layouts)) > 1:
            raise CheckpointError(f"{settings.path} gives the format {layouts[0]}, and {own.path.name} {layouts[1]}")
        lacking = {key: value for key, value in own.values.items() if key not in settings.values}
        return Settings(settings.path, lacking).overridden(settings) if lacking else settings

    def _layout(self, settings: Settings) -> str:
        """Reads the layout, which may be under any of three keys."""
        stated = {key: settings.get(key, str, "") for key in _LAYOUT_KEYS}
        for key, layout in stated.items():
            if layout and layout.lower() not in self.LAYOUTS:
                raise settings.error(key, f"is {layout!r:.60}; moejax supports {', '.join(self.LAYOUTS)}")
        if len(layouts := {layout.lower() for layout in stated.values() if layout}) > 1:
            raise settings.error(" and ".join(filter(stated.get, stated)), f"disagree: {', '.join(sorted(layouts))}")
        return min(layouts, default=self.LAYOUTS[0])

    @abstractmethod
    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]: ...

    @abstractmethod
    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor: ...

    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor:
        settings = self._own_settings.get(module, self.settings)
        bits = settings.choice("bits", self.BITS)
        tile = Tile(1, group_width(settings, "group_size", settings.get("group_size", int, 128)))
        codes, scales, zeros = (self.plane(module, name) for name in ("qweight", "scales", "qzeros"))
        require_whole_blocks(codes, columns)
        rows = scales.shape[-1] if scales.shape else 1
        _, groups = tile.grid((1, columns))
        require_plane(scales, FLOAT_TYPES, (groups, rows), codes)
        require_plane(codes, ["I32"], self._shape_of_codes(rows, columns, bits), scales)
        require_plane(zeros, ["I32"], (groups, -(-rows * bits // 32)), codes)
        return self._joined(module, settings, Planes(codes, Transposed.of(scales), zeros, bits, tile))


# AWQ's `gemm` layout: a word holds one column's codes for eight rows, the even rows' first.


def _nibbles_of(rows: np.ndarray) -> np.ndarray:
    return rows // 8 * 8 + rows % 8 // 2 + rows % 2 * 4


@dataclass(frozen=True)
class _CodesByRow(Elements):
    """Two neighbouring columns to a byte."""

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        words = range(rows.start // 8, -(-rows.stop // 8))
        stored = self.sources[0].window(0, scaled(columns, 2), words).view(np.uint8)
        even, odd = stored[::2], stored[1::2]
        by_nibble = np.stack([(even & 15 | odd << 4).T, (even >> 4 | odd & 240).T], axis=1).reshape(-1, len(columns))
        return by_nibble[_nibbles_of(np.arange(rows.start, rows.stop)) - 8 * words.start]


class AWQ(Grouped):
    NAME, BITS, LAYOUTS = "awq", (4,), ("gemm",)

    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns, -(-rows // 8)

    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor:
        codes, scales, zeros, bits, tile = planes
        rows = scales.shape[0]
        by_row = _CodesByRow(codes.name, "U8", (rows, codes.shape[0] // 2), (codes,))
        return integer_matrix(by_row, scales, ZeroPoints.of(Transposed.of(zeros), rows, bits, _nibbles_of), bits, tile)


# GPTQ: a row's codes run down a column of words. With `desc_act`, a group's columns lie anywhere.


def _add_one_to_each(bits: int, words: np.ndarray) -> np.ndarray:
    """Adds with carries, since GPTQModel subtracted from whole words, and a zero point of 0 borrowed from the next."""
    return (words.view(np.uint32) + np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)


def _first_formats_zeros(words: StoredTensor, rows: int, bits: int) -> StoredTensor:
    """GPTQ's first format stores each zero point minus one."""
    if 32 % bits:
        return Changed.of(ZeroPoints.of(words, rows, bits), "U8", lambda points: (points + 1) % 2**bits)
    return ZeroPoints.of(Changed.of(words, "I32", partial(_add_one_to_each, bits)), rows, bits)


@dataclass(frozen=True)
class _InEitherFormat(Elements):
    """The sources are the same zero points, read as the first format and as the second."""

    is_second: Callable[[], bool]

    def _values(self, matrix: int, rows: range, columns: range) -> np.ndarray:
        return self.sources[self.is_second()].window(matrix, rows, columns)


def _in_the_middle(plane: StoredTensor, middle: int, points: np.ndarray) -> np.ndarray:
    """Any other value means that the file is damaged, or is not in the format that it is read in."""
    if (wrong := points[points != middle]).size:
        raise plane.error(f"holds the zero point {wrong[0]}, where sym and the format in the config give {middle}")
    return points


class GPTQ(Grouped):
    NAME, BITS, LAYOUTS = "gptq", INTEGER_BITS, ("gptq", "gptq_v2")

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        self._witness: ZeroPoints | None = None  # of the first symmetric matrix, as they are stored

    @cached_property
    def _is_mislabelled(self) -> bool:
        """Qwen3.5's releases are in the second format, and do not say so. A symmetric zero point tells them apart.

        It is read with the first weights, since opening a checkpoint reads only headers.
        """
        stored = self._witness
        return stored is not None and stored.window(0, range(1), range(1)).item() == 2 ** (stored.bits - 1)

    def _zero_points(self, settings: Settings, planes: Planes) -> StoredTensor:
        words, rows, symmetric = Transposed.of(planes.zeros), planes.scales.shape[0], settings.get("sym", bool, True)
        stored = ZeroPoints.of(words, rows, planes.bits)
        points: StoredTensor = stored
        if self._layout(settings) == "gptq":
            if symmetric and self._witness is None:
                self._witness = stored
            readings = _first_formats_zeros(words, rows, planes.bits), stored
            points = _InEitherFormat(stored.name, "U8", stored.shape, readings, lambda: self._is_mislabelled)
        if symmetric:
            return Changed.of(points, "U8", partial(_in_the_middle, planes.zeros, 2 ** (planes.bits - 1)))
        return points

    def _shape_of_codes(self, rows: int, columns: int, bits: int) -> tuple[int, int]:
        return columns * bits // 32, rows

    def _joined(self, module: str, settings: Settings, planes: Planes) -> StoredTensor:
        codes, scales, _, bits, tile = planes
        keeping_order = {
            "desc_act": not settings.get("desc_act", bool, False),
            "static_groups": settings.get("static_groups", bool, False),
            "group_size": scales.shape[1] == 1,
        }
        in_order_by, groups = next(filter(keeping_order.get, keeping_order), ""), None
        if f"{module}.g_idx" in self.pool or not in_order_by:
            groups = Groups(self.plane(module, "g_idx"), in_order_by)
        return integer_matrix(Transposed.of(codes), scales, self._zero_points(settings, planes), bits, tile, groups)
