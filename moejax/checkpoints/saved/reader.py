"""Reading the folder that `LanguageModel.save` writes: a manifest, a tokenizer and an Orbax checkpoint a layer.

The arrays are read with TensorStore, as Orbax does, but by index: a device's experts need not be a run.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from gguf import GGUFValue

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.config_table import config_from_table
from moejax.checkpoints.draft.file import read_draft
from moejax.checkpoints.encoder_files import EncoderFiles
from moejax.checkpoints.generation import read_generation
from moejax.checkpoints.gguf.adapter import read_adapter
from moejax.checkpoints.gguf.writer import typed
from moejax.checkpoints.holding import TextCopies
from moejax.checkpoints.mmproj.reader import read_mmproj
from moejax.checkpoints.settings import Settings, read_json
from moejax.checkpoints.templates import DEFAULT, chat_template
from moejax.checkpoints.tensors.stored import ELEMENT_TYPES, StoredTensor, extra_shape
from moejax.checkpoints.tensors.validation import validated_weights
from moejax.checkpoints.tensors.views import Transposed
from moejax.checkpoints.unread_keys import judge_unread
from moejax.checkpoints.vocabulary import blaming
from moejax.errors import CheckpointError
from moejax.models.family import weight_shapes
from moejax.quant import FORMATS
from moejax.quant.packed import EXTRAS, FLOAT_TYPES, aligned_empty
from moejax.roles import Shape
from moejax.text import Tokenizer

MANIFEST, TOKENIZER, ADAPTER, ENCODERS = "moejax.json", "tokenizer.json", "adapter.gguf", "mmproj.gguf"
DRAFT = "draft.gguf"
NOTES = "general."  # of GGUF's keys, those that describe a model in any format
CUSTOM = "custom"  # the Orbax checkpoint of the custom parameters
FORMAT_VERSION = 2  # which adds custom modules. A model without any is written as version 1


def array_name(weight: str, extra: str) -> str:
    return f"{weight}_{extra}" if extra else weight


def group_name(layer: int | None) -> str:
    return "model" if layer is None else f"layer_{layer}"


@dataclass(frozen=True)
class _SavedTensor(StoredTensor):
    folder: Path

    @property
    def files(self) -> set[Path]:
        return {self.folder / self.name}

    @contextmanager
    def opened(self) -> Iterator[Any]:
        import tensorstore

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

    def _read_bytes(self, leading: np.ndarray, columns: slice) -> np.ndarray:
        """In one request, since a chunk on disk may span several experts."""
        data = aligned_empty((len(leading), *self.shape[1:-1], columns.stop - columns.start), np.uint8)
        data[leading < 0] = 0
        if (real := leading >= 0).any():
            with self.opened() as store:
                width = store.dtype.numpy_dtype.itemsize
                rows = store[leading[real]] if len(self.shape) > 1 else store[None]
                data[real] = rows[..., columns.start // width : columns.stop // width].read().result().view(np.uint8)
        return data


def _extra(folder: Path, name: str, extra: str, weight_shape: Shape) -> StoredTensor:
    kind, shape = EXTRAS[extra], extra_shape(extra, weight_shape)
    if extra != "multipliers":
        return _SavedTensor(name, kind, shape, folder)
    return Transposed(name, kind, shape, (_SavedTensor(name, kind, shape[:1], folder),))  # a vector, as a column


def _find(folder: Path, types: Settings, layer: int | None, role: str, shape: Shape) -> StoredTensor:
    name = f"{group_name(layer)}/{role}"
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
    """Such as the model's name and licence."""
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
