"""A reference model's predictions on disk, so that it runs once for any number of comparisons.

Beside `reference.json`, each file holds NumPy arrays, one after another. `routers.npy` has the reference's routers,
which tell its experts apart. A chunk's has the expert ids, and then blocks of log-probabilities in steps of 1/2048
below zero, as uint16. Version 1 has no routers, and names the reference by a fingerprint, which other models may share.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import jax.numpy as jnp
import numpy as np

from moejax.analysis.comparison import Predictions, Router, predict, scored_tokens
from moejax.checkpoints.identity import differences, fingerprint, model_identity
from moejax.checkpoints.output import claim_folder, replacing
from moejax.decoder.edits import Edit
from moejax.errors import DAMAGED_ARRAYS, MoejaxError
from moejax.inference.runner import Runner
from moejax.parallel.job import true_on_first_process, wait_for_all
from moejax.settings import read_json

_MANIFEST, _ROUTERS = "reference.json", "routers.npy"
_FORMAT_VERSION = 2
_STEPS = 2048  # in a nat, so that the floor is -32
_MOST_DRIFT = 0.01  # in nats, on average
_MOST_OVER_NOISE = 2


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except (OSError, *DAMAGED_ARRAYS) as error:
        raise MoejaxError(f"{path} is damaged ({error}); delete it to have it made again") from None


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _first_block(runner: Runner, chunk: np.ndarray) -> np.ndarray:
    return next(iter(predict(runner, chunk, with_routing=False).blocks))


def _drift(other: np.ndarray, own: np.ndarray) -> float:
    rows = min(len(own), len(other))
    return (np.exp(own[:rows]) * np.abs(other[:rows] - own[:rows])).sum(axis=1).mean()


def _nudged(runner: Runner) -> Runner:
    """The same model with its embeddings perturbed slightly, to measure how much rounding moves its predictions."""
    model = runner.model
    nudge = Edit.of(model.config, "residual", lambda x, at: x + 1e-5 * jnp.roll(x, 1, axis=-1), [0], None)
    return Runner(model.with_edits((*model.edits, nudge)), runner.limit)


class ReferenceCache:
    """Without a `reference`, it serves only the chunks that it holds."""

    def __init__(self, folder: Path, reference: Runner | None, routers: list[Router] | None, context: int) -> None:
        self._folder, self._reference = folder, reference
        identity = reference and model_identity(reference.model, shapes=reference.observed_shapes(context - 1))
        if reference:
            config = reference.model.config
            facts = {"model": identity, "vocabulary_size": config.vocabulary_size, "experts": config.experts_by_layer}
            claim_folder(folder / _MANIFEST, _FORMAT_VERSION, facts)
        wait_for_all()
        manifest = read_json(folder / _MANIFEST)
        manifest.require_version(_FORMAT_VERSION)
        self._unconfirmed = manifest.get("format_version", int) == 1
        if reference and self._unconfirmed:
            if fingerprint(reference.model) != manifest.get("model", str):
                raise self._refusal("weights, routing or backend")
        elif identity and (differing := differences(manifest.get("model", dict), identity)):
            raise self._refusal(differing)
        self.vocabulary_size: int = manifest.get("vocabulary_size", int)
        self.experts = tuple(manifest.get_list("experts", int))
        self.routers = routers
        if routers is None:
            self.routers = self._read_routers()
        elif not self._unconfirmed and not true_on_first_process((folder / _ROUTERS).exists()):
            with replacing(folder / _ROUTERS) as file:
                for router in routers:
                    np.save(file, router)

    def _read_routers(self) -> list[Router] | None:
        if not (path := self._folder / _ROUTERS).exists():
            return None
        with _reading(path) as file:
            return [np.load(file) for count in self.experts if count]

    def _refusal(self, differing: str) -> MoejaxError:
        return MoejaxError(
            f"{self._folder} holds the predictions of another model, which differs in its {differing}; name a new "
            "folder, or pass None as the reference to use them even so"
        )

    def _confirm(self, reference: Runner, chunk: np.ndarray, path: Path) -> None:
        """Checks that a cache of version 1 belongs to this reference, by running one of its chunks again."""
        _, stored = self._read(path, 1)
        own = _first_block(reference, chunk)
        drift = _drift(stored / -_STEPS, own)
        # Kernels may sum in another order than they did then, and packed weights magnify a last bit.
        if drift > _MOST_DRIFT and drift > _MOST_OVER_NOISE * _drift(_first_block(_nudged(reference), chunk), own):
            raise self._refusal("predictions")
        self._unconfirmed = False

    def predictions(self, chunk: np.ndarray) -> Predictions:
        path = self._folder / f"{hashlib.sha256(chunk.astype('<i4').tobytes()).hexdigest()[:32]}.arrays"
        if not true_on_first_process(path.exists()):
            if not self._reference:
                raise MoejaxError(f"{self._folder} was made with another text or context; pass the reference model too")
            self._write(path, predict(self._reference, chunk, with_routing=True))
        elif self._reference and self._unconfirmed:
            self._confirm(self._reference, chunk, path)
        arrays = self._read(path, len(scored_tokens(chunk)))
        ids = next(arrays)
        blocks = (_log_softmax(steps * np.float32(-1 / _STEPS)) for steps in arrays)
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
        with _reading(path) as file:
            ids = np.load(file)
            counts = [count for count in self.experts if count]
            for layer, count in zip(ids, counts, strict=True) if ids.size else ():
                if layer.dtype.kind != "i" or layer.min() < -1 or layer.max() >= count:
                    raise ValueError("it names an expert that the reference lacks")
            yield ids
            while rows > 0:
                yield (block := np.load(file).reshape(-1, self.vocabulary_size))
                rows -= len(block)
