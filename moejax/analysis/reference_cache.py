"""A reference model's predictions on disk, so that it runs once for any number of comparisons.

Format 1: `reference.json`, and for each chunk a file of NumPy arrays, one after another: the expert ids, and then
blocks of log-probabilities in steps of 1/2048 below zero, as uint16.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from moejax.analysis.scoring import Predictions, predict, scored_tokens
from moejax.checkpoints.atomic import claim_folder, replacing
from moejax.checkpoints.settings import read_json
from moejax.errors import MoejaxError
from moejax.inference.reply import log_softmax
from moejax.inference.runner import Runner
from moejax.model.fingerprint import fingerprint
from moejax.parallel.job import true_on_first_process, wait_for_all

_MANIFEST = "reference.json"
_FORMAT_VERSION = 1
_STEPS = 2048  # in a nat, so that the floor is -32


class ReferenceCache:
    """Without a `reference`, it serves only the chunks that it holds."""

    def __init__(self, folder: Path, reference: Runner | None) -> None:
        self._folder, self._reference = folder, reference
        made_by = reference and fingerprint(reference.model)
        if reference:
            config = reference.model.config
            facts = {"model": made_by, "vocabulary_size": config.vocabulary_size, "experts": config.experts_by_layer}
            claim_folder(folder / _MANIFEST, _FORMAT_VERSION, facts)
        wait_for_all()
        manifest = read_json(folder / _MANIFEST)
        manifest.require_version(_FORMAT_VERSION)
        if made_by not in (None, manifest.get("model", str)):
            raise MoejaxError(f"{folder} holds the predictions of another model, routing or backend; name a new folder")
        self.vocabulary_size: int = manifest.get("vocabulary_size", int)
        self.experts = tuple(manifest.get_list("experts", int))

    def predictions(self, chunk: np.ndarray) -> Predictions:
        path = self._folder / f"{hashlib.sha256(chunk.astype('<i4').tobytes()).hexdigest()[:32]}.arrays"
        if not true_on_first_process(path.exists()):
            if not self._reference:
                raise MoejaxError(f"{self._folder} was made with another text or context; pass the reference model too")
            self._write(path, predict(self._reference, chunk, with_routing=True))
        arrays = self._read(path, len(scored_tokens(chunk)))
        ids = next(arrays)
        blocks = (log_softmax(steps * np.float32(-1 / _STEPS)) for steps in arrays)
        return Predictions(blocks, ids if ids.size else None)

    def _write(self, path: Path, found: Predictions) -> None:
        with replacing(path) as file:
            np.save(file, np.zeros(0, np.int32) if found.expert_ids is None else found.expert_ids)
            for block in found.blocks:
                if not np.isfinite(block).all():
                    raise MoejaxError("the reference's logits are not finite; its weights may be damaged")
                steps = np.rint(np.minimum(-_STEPS * block, 2**16 - 1)).astype(np.uint16)
                best = np.arange(len(block)), block.argmax(axis=1)
                steps += (steps == steps[best][:, None]).astype(np.uint16)  # rounding must not change the best token
                steps[best] -= 1
                np.save(file, steps)
        wait_for_all()

    def _read(self, path: Path, rows: int) -> Iterator[np.ndarray]:
        try:
            with path.open("rb") as file:
                yield np.load(file)
                while rows > 0:
                    yield (block := np.load(file).reshape(-1, self.vocabulary_size))
                    rows -= len(block)
        except (OSError, ValueError, EOFError) as error:
            raise MoejaxError(f"{path} is damaged ({error}); delete it to have it made again") from None
