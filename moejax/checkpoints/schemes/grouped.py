"""What AWQ and GPTQ share: their planes' names, their many harmless keys, and GPTQModel's settings by module."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from moejax.checkpoints.schemes.integers import group_width, require_whole_blocks
from moejax.checkpoints.schemes.method import Method, require_understood
from moejax.checkpoints.schemes.module_lists import by_parts, matched_from_start
from moejax.checkpoints.schemes.planes import Tile, require_plane
from moejax.checkpoints.settings import Settings, read_json
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Transposed
from moejax.errors import CheckpointError
from moejax.quant.packed import FLOAT_TYPES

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
    """Checked, and as in the file, but that `scales` are [rows, groups]."""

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
        """Under any of its three keys."""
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
