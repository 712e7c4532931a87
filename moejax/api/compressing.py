"""Making a GGUF file, and the importance that guides it."""

import os
from collections.abc import Mapping
from pathlib import Path

from moejax.api.analysing import Text, chunks_of
from moejax.api.language_model import LanguageModel, require_model
from moejax.checkpoints import open_checkpoint
from moejax.checkpoints.imatrix_file import Imatrix
from moejax.compress.imatrix import measure_importance
from moejax.compress.queue import CHUNK_WEIGHTS
from moejax.compress.recipe import REQUANTIZING, make_recipe, preset_named
from moejax.compress.report import QuantizeReport
from moejax.compress.to_gguf import write_gguf
from moejax.errors import require_integer
from moejax.quant.mixes import MIXES


def imatrix(lm: LanguageModel, text: Text, *, context: int | None = None, chunks: int | None = None) -> Imatrix:
    """Measures how much each weight matters on a text, in separate chunks as llama-imatrix does.

    Args:
        text: a str is the text itself, a Path a UTF-8 file, and ints are token ids.
        context: tokens in a chunk; 512, or the whole text if that is shorter.
        chunks: use only the first so many.
    """
    require_model("imatrix", lm)
    dataset = Path(text).name if isinstance(text, os.PathLike) else "text"
    return measure_importance(lm._runner(), chunks_of(lm, text, context, chunks), dataset)


def quantize(
    source: str | os.PathLike[str] | LanguageModel,
    output: str | os.PathLike[str],
    preset: str,
    *,
    imatrix: Imatrix | str | os.PathLike[str] | None = None,
    tensor_types: Mapping[str, str] | None = None,
    allow_requantize: bool = False,
    split_bytes: int | None = None,
    threads: int | None = None,
    chunk_weights: int = CHUNK_WEIGHTS,
    dry_run: bool = False,
) -> QuantizeReport:
    """Writes a GGUF file, from whatever `load` opens or from a loaded model as it is now.

    Args:
        preset: one of llama-quantize's, such as "Q4_K_M" or "IQ3_XXS", or "BF16", "F16" or "F32".
        imatrix: from `moejax.imatrix`, or a file in either of llama.cpp's forms.
        tensor_types: overrides, from a regular expression for GGUF's names to a type. The first that matches wins.
        allow_requantize: convert weights that are quantized already, which adds a second error to the first.
        split_bytes: the most bytes of tensors in one part. Unless given, there is one file.
        threads, chunk_weights: how the work is shared out. Neither changes the file.
        dry_run: only report the types and sizes.
    """
    preset = preset_named(preset)
    require_integer("chunk_weights", chunk_weights, 1, 1 << 30)
    for name, value, most in [("threads", threads, 1024), ("the size of a part", split_bytes, 1 << 60)]:
        if value is not None:
            require_integer(name, value, 1, most)
    if imatrix is not None and not isinstance(imatrix, Imatrix):
        imatrix = Imatrix.load(imatrix)
    checkpoint = source._checkpoint() if isinstance(source, LanguageModel) else open_checkpoint(source)
    recipe = make_recipe(checkpoint, preset, imatrix, tensor_types, None if allow_requantize else REQUANTIZING)
    labels = {"general.file_type": MIXES[preset].file_type}
    if imatrix:
        labels |= {
            "quantize.imatrix.entries_count": len(imatrix.entries),
            "quantize.imatrix.chunks_count": imatrix.chunks,
        }
    return write_gguf(
        checkpoint,
        recipe,
        Path(output).expanduser(),
        labels=labels,
        sources=imatrix._files if imatrix else (),
        split_bytes=split_bytes or 0,
        threads=threads,
        chunk_weights=chunk_weights,
        dry_run=dry_run,
    )
