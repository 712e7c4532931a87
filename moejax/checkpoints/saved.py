"""Our own format: a folder with a manifest, a tokenizer and an Orbax checkpoint for each layer."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
from gguf import GGUFValue

from moejax.checkpoints.checkpoint import Checkpoint, config_as_table, config_from_table, needs_later_settings
from moejax.checkpoints.draft.files import read_draft, write_draft
from moejax.checkpoints.encoder_files import EncoderFiles
from moejax.checkpoints.generation import GGUF_SAMPLING, generation_config, read_generation
from moejax.checkpoints.gguf.adapter import read_adapter, write_adapter
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.writer import typed, write_tensors
from moejax.checkpoints.held_files import HeldFile, TextCopies
from moejax.checkpoints.live import custom_arrays, stored_arrays, unplaced
from moejax.checkpoints.mmproj import read_mmproj, write_mmproj
from moejax.checkpoints.output import write_json, write_text, writing_folder
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, StoredTensor, TensorPool, extra_shape
from moejax.checkpoints.tensors.validation import validated_weights
from moejax.checkpoints.tensors.views import Transposed
from moejax.checkpoints.vocabulary import DEFAULT, blaming, chat_template, templates_by_name
from moejax.decoder import Decoder
from moejax.errors import CheckpointError
from moejax.models.family import weight_shapes
from moejax.parallel.job import watched
from moejax.quant import FORMATS
from moejax.quant.packed import EXTRAS, FLOAT_TYPES, type_name
from moejax.roles import TABLE, Shape
from moejax.settings import Settings, judge_unread, read_json
from moejax.text import Tokenizer

# The arrays are read with TensorStore, as Orbax does, but by index: a device's experts need not be contiguous.

MANIFEST, TOKENIZER, ADAPTER, ENCODERS = "moejax.json", "tokenizer.json", "adapter.gguf", "mmproj.gguf"
DRAFT = "draft.gguf"
NOTES = "general."  # of GGUF's keys, those that describe a model in any format
CUSTOM = "custom"  # the Orbax checkpoint of the custom parameters
TABLE_FILE = "table.gguf"  # from which single rows can be read, as they cannot from Orbax's compressed chunks
# Version 2 adds custom modules, and 3 the settings of more families. A model is written as the lowest that holds it.
FORMAT_VERSION = 3


def array_name(weight: str, extra: str) -> str:
    return f"{weight}_{extra}" if extra else weight


def group_name(layer: int | None) -> str:
    return "model" if layer is None else f"layer_{layer}"


@dataclass(frozen=True)
class _SavedTensor(StoredTensor):
    folder: Path
    manifest: HeldFile | None = field(default=None, kw_only=True)  # shows whether the folder is still the same

    @property
    def files(self) -> set[Path]:
        return {self.folder / self.name}

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import tensorstore

        if self.manifest and not self.manifest.is_at(self.folder / MANIFEST):
            raise CheckpointError(f"{self.folder} has been moved or replaced since the model was loaded")
        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{self.folder.resolve() / self.name}/"}}
        try:
            # A lost chunk would otherwise read as zeros.
            yield tensorstore.open(spec | {"fill_missing_data_reads": False}, read=True).result()
        except ValueError as error:
            reason = str(error).partition(" [")[0]
            raise CheckpointError(f"{self.folder}: tensor {self.name} is missing or damaged: {reason}") from error

    def require_whole(self) -> None:
        dtype = ELEMENT_TYPES["U8" if self.type_name in FORMATS else self.type_name]
        shape = (*self.shape[:-1], self.row_bytes // dtype.itemsize)
        with self.opened() as store:
            found = store.dtype.numpy_dtype, store.shape
        if found != (dtype, shape):
            raise CheckpointError(
                f"{self.folder}: tensor {self.name} is {found[0]} of shape {found[1]}, "
                f"where the manifest gives {dtype} of {shape}"
            )

    def fill(self, out: np.ndarray, matrix: int, row: int, byte: int) -> None:
        with self.opened() as store:
            width = store.dtype.numpy_dtype.itemsize
            if len(self.shape) == 3:
                store = store[matrix]
            rows = store[row : row + len(out)] if len(self.shape) > 1 else store[None]
            out[:] = rows[:, byte // width : (byte + out.shape[1]) // width].read().result().view(np.uint8)

    def fill_all(self, out: np.ndarray, leading: np.ndarray, byte: int = 0) -> None:
        """Makes one request, since a chunk on disk may span several experts."""
        out[leading < 0] = 0
        if (real := leading >= 0).any():
            with self.opened() as store:
                width = store.dtype.numpy_dtype.itemsize
                rows = store[leading[real]] if len(self.shape) > 1 else store[None]
                out[real] = rows[..., byte // width : (byte + out.shape[-1]) // width].read().result().view(np.uint8)

    def held_by(self, hold: Callable[[Path], HeldFile]) -> Self:
        return replace(super().held_by(hold), folder=self.folder.absolute(), manifest=hold(self.folder / MANIFEST))


def _extra(folder: Path, name: str, extra: str, weight_shape: Shape) -> StoredTensor:
    kind, shape = EXTRAS[extra], extra_shape(extra, weight_shape)
    if extra != "multipliers":
        return _SavedTensor(name, kind, shape, folder)
    return Transposed(name, kind, shape, (_SavedTensor(name, kind, shape[:1], folder),))  # a vector, as a column


def _find(folder: Path, types: Settings, layer: int | None, role: str, shape: Shape) -> StoredTensor:
    name = f"{group_name(layer)}/{role}"
    if role == TABLE:
        return TensorPool(folder / TABLE_FILE, read_gguf(folder / TABLE_FILE)[1]).take(name)
    tensor = _SavedTensor(name, types.choice(name, [*FLOAT_TYPES, *FORMATS]), shape, folder)
    with tensor.opened() as store:
        tensor = replace(tensor, shape=(*store.shape[:-1], shape[-1]))  # `require_whole` checks the rows' length
    extras = {
        extra: _extra(folder, array_name(name, extra), extra, shape)
        for extra in EXTRAS
        if array_name(name, extra) in types.values and tensor.type_name in FORMATS
    }
    return replace(tensor, extras=extras)


def _read_custom(folder: Path, path: str, like: Any) -> np.ndarray:
    with _SavedTensor(f"{CUSTOM}/{path}", "F32", like.shape, folder).opened() as store:
        if (found := (store.dtype.numpy_dtype, store.shape)) != (like.dtype, like.shape):
            raise CheckpointError(
                f"{folder}: {path} is {found[0]} of shape {found[1]}, and the module has {like.dtype} of {like.shape}"
            )
        return store.read().result()


def _read_tokenizer(files: TextCopies, settings: Settings) -> Tokenizer:
    """Undoes `Tokenizer._serialise`."""
    source = settings.get("chat_template", str, None)
    by_name = settings.get("chat_templates", dict, {DEFAULT: source} if source else {})
    with blaming(files.folder / TOKENIZER):
        template = chat_template(by_name, settings.get("special_tokens", dict))
        bpe = tokenizers.Tokenizer.from_str(files.text(TOKENIZER))
        tokenizer = Tokenizer(bpe, template, settings.get_list("unused_ids", int))
    judge_unread(settings, strict=["*"])
    return tokenizer


def _notes(manifest: Settings) -> dict[str, GGUFValue]:
    """Reads the descriptive metadata, such as the model's name and licence."""
    notes = Settings(manifest.path, manifest.get("notes", dict, {}), parents="notes.")
    return typed({key: notes.get(key, str) for key in notes.values if key.startswith(NOTES)})


def open_saved(folder: Path) -> Checkpoint:
    manifest = read_json(folder / MANIFEST)
    manifest.require_version(FORMAT_VERSION)
    with manifest.blamed():
        config = config_from_table(manifest.table("config"))
    types = manifest.table("types")
    modules = manifest.get("custom_modules", dict, {})
    custom = {path: partial(_read_custom, folder, path) for path in manifest.get_list("custom_parameters", str, [])}
    absent = [name for name in weight_shapes(config) if f"{group_name(name[0])}/{name[1]}" not in types.values]
    tensors = validated_weights(config, partial(_find, folder, types), set(absent if modules else ()))
    names = {array.name for tensor in tensors.values() for array in (tensor, *tensor.extras.values())}
    if spare := sorted(types.values.keys() - names):
        raise types.error(spare[0], "is an array that the config has no place for")
    load_tokenizer = None
    if manifest.get("tokenizer", dict, None):
        load_tokenizer = partial(_read_tokenizer, TextCopies(folder, [TOKENIZER]), manifest.table("tokenizer"))
    adapter = read_adapter(folder / ADAPTER, config) if manifest.get("adapter", bool, False) else {}
    end_ids = frozenset(manifest.get_list("end_ids", int))
    encoders = EncoderFiles()
    if manifest.get("encoders", bool, False):
        encoders = EncoderFiles(partial(read_mmproj, folder.absolute() / ENCODERS)).found_now()
    draft = read_draft(folder / DRAFT) if manifest.get("draft", bool, False) else None
    notes = _notes(manifest)
    stated = Settings(manifest.path, manifest.get("generation", dict, {}), parents="generation.")
    judge_unread(manifest, strict=["*"])
    sampling, rest = read_generation(stated, config.max_positions)
    return Checkpoint(
        folder,
        config,
        tensors,
        end_ids,
        load_tokenizer,
        notes | rest,
        adapter=adapter,
        encoders=encoders,
        sampling=sampling,
        draft=draft,
        custom_modules=modules,
        custom_parameters=custom,
    )


# Writing a model with Orbax, from any mesh, in the form that `open_saved` reads.

_CHUNK_BYTES = 1 << 22  # a read fetches at least one whole chunk


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns, for each layer, that it has nothing to merge of a format that we turned off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def write_with_orbax(folder: Path, arrays: dict[str, Any]) -> None:
    import orbax.checkpoint as orbax

    logging.getLogger("absl").addFilter(_is_news)
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    settings = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    for name in (name for name, array in arrays.items() if array.ndim == 3):  # so that one expert can be read alone
        settings[name] = orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES, shard_axes=(0,))
    with watched(), orbax.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, orbax.args.PyTreeSave(arrays, save_args=settings))


def _write_weights(folder: Path, model: Decoder, now: Checkpoint) -> dict[str, str]:
    """Writes one layer at a time, since undoing a layout makes a copy. Returns each array's type."""
    weights, types = model.weights(), {}
    for layer, entries in groupby(model.weight_shapes().items(), key=lambda entry: entry[0][0]):
        arrays: dict[str, Any] = {}
        for (_, role), shape in entries:
            if role == TABLE:
                name, table = f"{group_name(layer)}/{role}", now.tensors[layer, role]
                write_tensors(folder / TABLE_FILE, "table", {name: table})
                types[name] = table.type_name
                continue
            weight = unplaced(model, weights, (layer, role), shape)
            for extra, array in stored_arrays(weight).items():
                name = array_name(role, extra)
                arrays[name] = array.reshape(-1) if extra == "multipliers" else array
                types[f"{group_name(layer)}/{name}"] = EXTRAS[extra] if extra else type_name(weight)
        write_with_orbax(folder / group_name(layer), arrays)
    return types


def _notes_to_keep(now: Checkpoint) -> dict[str, str]:
    of_the_file = ("general.architecture", "general.type", GGUF_SAMPLING)
    texts = {key: entry.value for key, entry in now.metadata.items() if isinstance(entry.value, str)}
    return {key: text for key, text in texts.items() if key.startswith(NOTES) and not key.startswith(of_the_file)}


def save_model(path: Path, model: Decoder, now: Checkpoint) -> None:
    """`now` is the checkpoint that describes the model in its present state."""
    tokenizer = now.load_tokenizer() if now.load_tokenizer else None
    manifest: dict[str, Any] = {
        "format_version": 1,
        "config": config_as_table(now.config),
        "end_ids": sorted(now.end_ids),
    }
    custom = custom_arrays(model)
    if custom or now.custom_modules:
        manifest |= {"format_version": 2, "custom_modules": now.custom_modules}
        manifest["custom_parameters"] = list(custom)
    if needs_later_settings(now.config):
        manifest["format_version"] = 3
    manifest["generation"] = generation_config(now.sampling, now.metadata)
    manifest["encoders"] = bool(encoders := now.encoders_to_keep())
    if draft := now.draft and now.draft.to_keep():
        manifest["draft"] = True
    if notes := _notes_to_keep(now):
        manifest["notes"] = notes
    with writing_folder(path) as folder:
        manifest |= {"adapter": bool(now.adapter), "types": _write_weights(folder, model, now)}
        if custom:
            write_with_orbax(folder / CUSTOM, custom)
        if now.adapter:
            write_adapter(folder / ADAPTER, now.config, now.adapter)
        if encoders:
            write_mmproj(folder / ENCODERS, encoders)
        if draft:
            write_draft(folder / DRAFT, draft)
        if tokenizer:
            vocabulary, settings = tokenizer._serialise()
            by_name = templates_by_name(tokenizer._template)
            manifest["tokenizer"] = settings | ({"chat_templates": by_name} if by_name.keys() - {DEFAULT} else {})
            write_text(folder / TOKENIZER, vocabulary)
        write_json(folder / MANIFEST, manifest)
