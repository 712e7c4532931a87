"""Making a GGUF file, and the importance that guides it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moejax.api.analysing import chunks_of
from moejax.api.calibrating import CALIBRATION_TOKENS, calibration_pass, quantize_calibrated
from moejax.api.language_model import LanguageModel, require_model
from moejax.checkpoints import Checkpoint, open_checkpoint
from moejax.checkpoints.imatrix_file import Imatrix
from moejax.checkpoints.sketch import sketch_of_checkpoint, sketch_of_model
from moejax.compress.budget import candidates
from moejax.compress.imatrix import measure_importance
from moejax.compress.recipe import REQUANTIZING, Recipe, file_type, make_recipe, require_one_request
from moejax.compress.report import QuantizeReport
from moejax.compress.sizes import parse_size
from moejax.compress.to_gguf import GGUFWriting
from moejax.compress.type_plan import read_plan
from moejax.data.chunks import records_to_measure
from moejax.data.records import Data
from moejax.errors import MoejaxError, require_integer
from moejax.paths import local_path


def imatrix(lm: LanguageModel, text: Data, *, context: int | None = None, chunks: int | None = None) -> Imatrix:
    """Measures how much each weight matters on a text, in separate chunks as llama-imatrix does.

    Args:
        text: data as `finetune` takes it. Records are joined, with an end token between them.
        context: tokens in a chunk; 512, or the whole text if that is shorter.
        chunks: use only the first so many.
    """
    require_model("imatrix", lm)
    dataset = Path(text).name if isinstance(text, os.PathLike) else "text"
    return measure_importance(lm._runner(), chunks_of(lm, records_to_measure(text), context, chunks), dataset)


def _require_measured_on(source: object, checkpoint: Checkpoint, imatrix: Imatrix) -> None:
    """On this model with its adapter, if it has one, or without."""
    if not imatrix._base:
        return
    for adapter in [{}, checkpoint.adapter] if checkpoint.adapter else [{}]:
        if isinstance(source, LanguageModel):
            own = sketch_of_model(source.model, adapter)
        else:
            own = sketch_of_checkpoint(checkpoint, adapter)
        if not (label := imatrix._base.difference(own)):
            return
    raise MoejaxError(
        f"the imatrix is for another model, or another pruning of this one: {label} differs. If that is meant, pass "
        "allow_mismatch=True or --allow-mismatch"
    )


def quantize(
    source: str | os.PathLike[str] | LanguageModel,
    output: str | os.PathLike[str],
    preset: str | None = None,
    *,
    size: int | str | None = None,
    types: Mapping[str, str] | str | os.PathLike[str] | None = None,
    calibration: Data | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    imatrix: Imatrix | str | os.PathLike[str] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    allow_mismatch: bool = False,
    split: int | str | None = None,
    threads: int | None = None,
    dry_run: bool = False,
) -> QuantizeReport:
    """Writes a GGUF file, from whatever `load` opens or from a loaded model as it is now.

    Give one of `preset`, `size` and `types`.

    Args:
        preset: one of llama-quantize's, such as "Q4_K_M" or "IQ3_XXS", or "BF16", "F16" or "F32".
        size: the most bytes that the file may have, or such as "12GB". Types are then chosen by measurement.
        types: an earlier report's `types`, or a JSON file of them.
        calibration: a text as `imatrix` takes it, or a list of texts. Rounding errors are compensated for what each
            matrix sees of them, and the same call resumes one that was stopped.
        calibration_tokens: the most that are used, in equal shares from the texts.
        imatrix: from `moejax.imatrix`, or a file in either of llama.cpp's forms.
        tensor_types: overrides, from a regular expression for GGUF's names to a type. The first that matches wins.
        allow_requantize: convert weights that are quantized already, which adds a second error to the first.
        allow_mismatch: use an imatrix that was measured on another model.
        split: the most bytes of tensors in one part, or such as "40GB". Unless given, there is one file.
        threads: two for each core unless given. The file does not depend on it.
        dry_run: only report the types and sizes.
    """
    path = local_path(output)
    require_one_request(preset, size, types, calibrated := calibration is not None)
    if calibrated and imatrix is not None:
        raise MoejaxError("calibration measures all that an imatrix holds, and more; give only one of them")
    budget = None if size is None else parse_size("size", size)
    split_bytes = 0 if split is None else parse_size("split", split)
    if threads is not None:
        require_integer("threads", threads, 1, 1024)
    if imatrix is not None and not isinstance(imatrix, Imatrix):
        imatrix = Imatrix.load(imatrix)
    checkpoint = source._checkpoint() if isinstance(source, LanguageModel) else open_checkpoint(source)
    checkpoint.require_stock("gguf")
    if types is not None:
        wanted: Any = read_plan(checkpoint, types)
    else:
        wanted = {name: own[0] for name, own in candidates(checkpoint).items()} if budget else str(preset)
    recipe = make_recipe(
        checkpoint, wanted, imatrix, tensor_types, None if allow_requantize else REQUANTIZING, calibrated
    )
    labels = {}
    if imatrix:
        if not allow_mismatch:
            _require_measured_on(source, checkpoint, imatrix)
        labels = {
            "quantize.imatrix.entries_count": len(imatrix.entries),
            "quantize.imatrix.chunks_count": imatrix.chunks,
        }

    def writing(recipe: Recipe) -> GGUFWriting:
        return GGUFWriting(
            checkpoint,
            recipe,
            path,
            labels={"general.file_type": file_type(checkpoint, recipe)} | labels,
            split_bytes=split_bytes,
            threads=threads,
        )

    if calibration is not None:
        text_pass = calibration_pass(checkpoint, calibration, calibration_tokens)
        return quantize_calibrated(text_pass, recipe, budget, path, writing, dry_run)
    return writing(recipe).report(written=False) if dry_run else writing(recipe).write()
