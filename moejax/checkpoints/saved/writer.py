"""Writing a model with Orbax, from any mesh, in the form that `reader` reads."""

import logging
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from moejax.checkpoints.atomic import write_json, write_text, writing_folder
from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.draft.file import write_draft
from moejax.checkpoints.generation import GGUF_SAMPLING, generation_config
from moejax.checkpoints.gguf.adapter import write_adapter
from moejax.checkpoints.live import custom_arrays, stored_arrays, unplaced
from moejax.checkpoints.mmproj.writer import write_mmproj
from moejax.checkpoints.saved.reader import (
    ADAPTER,
    CUSTOM,
    DRAFT,
    ENCODERS,
    FORMAT_VERSION,
    MANIFEST,
    NOTES,
    TOKENIZER,
    array_name,
    group_name,
)
from moejax.checkpoints.templates import DEFAULT, templates_by_name
from moejax.decoder import Decoder
from moejax.parallel.watchdog import watched
from moejax.quant.packed import EXTRAS, type_name

_CHUNK_BYTES = 1 << 22  # the least that is read to get any of it


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns, for each layer, that it has nothing to merge of a format that we turned off."""
    return "Skipping merge of OCDBT" not in str(record.msg)


def write_with_orbax(folder: Path, arrays: dict[str, Any]) -> None:
    import orbax.checkpoint as orbax

    logging.getLogger("absl").addFilter(_is_news)
    handler = orbax.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True)
    settings = dict.fromkeys(arrays, orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    with watched(), orbax.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, orbax.args.PyTreeSave(arrays, save_args=settings))


def _write_weights(folder: Path, model: Decoder) -> dict[str, str]:
    """A layer at a time, since undoing a layout makes a copy. Returns each array's type."""
    weights, types = model.weights(), {}
    for layer, entries in groupby(model.weight_shapes().items(), key=lambda entry: entry[0][0]):
        arrays: dict[str, Any] = {}
        for (_, role), shape in entries:
            weight = unplaced(model, weights, (layer, role), shape)
            for extra, array in stored_arrays(weight).items():
                name = array_name(role, extra)
                arrays[name] = array.reshape(-1) if extra == "multipliers" else array
                types[f"{group_name(layer)}/{name}"] = EXTRAS[extra] if extra else type_name(weight)
        write_with_orbax(folder / group_name(layer), arrays)
    return types


def _notes(now: Checkpoint) -> dict[str, str]:
    of_the_file = ("general.architecture", "general.type", GGUF_SAMPLING)
    texts = {key: entry.value for key, entry in now.metadata.items() if isinstance(entry.value, str)}
    return {key: text for key, text in texts.items() if key.startswith(NOTES) and not key.startswith(of_the_file)}


def save_model(path: Path, model: Decoder, now: Checkpoint) -> None:
    """`now` describes the model."""
    tokenizer = now.load_tokenizer() if now.load_tokenizer else None
    manifest: dict[str, Any] = {"format_version": 1, "config": asdict(now.config), "end_ids": sorted(now.end_ids)}
    custom = custom_arrays(model)
    if custom or now.custom_modules:
        manifest |= {"format_version": FORMAT_VERSION, "custom_modules": now.custom_modules}
        manifest["custom_parameters"] = list(custom)
    manifest["generation"] = generation_config(now.sampling, now.metadata)
    manifest["encoders"] = bool(encoders := now.encoders_to_keep())
    if draft := now.draft and now.draft.to_keep():
        manifest["draft"] = True
    if notes := _notes(now):
        manifest["notes"] = notes
    with writing_folder(path) as partial:
        manifest |= {"adapter": bool(now.adapter), "types": _write_weights(partial, model)}
        if custom:
            write_with_orbax(partial / CUSTOM, custom)
        if now.adapter:
            write_adapter(partial / ADAPTER, now.config, now.adapter)
        if encoders:
            write_mmproj(partial / ENCODERS, encoders)
        if draft:
            write_draft(partial / DRAFT, draft)
        if tokenizer:
            vocabulary, settings = tokenizer._serialise()
            by_name = templates_by_name(tokenizer._template)
            manifest["tokenizer"] = settings | ({"chat_templates": by_name} if by_name.keys() - {DEFAULT} else {})
            write_text(partial / TOKENIZER, vocabulary)
        write_json(partial / MANIFEST, manifest)
