"""Whether a model with the user's own code can be run with a cache.

A cache takes a sequence in pieces, and only the stock mixers carry a state from one to the next. A module that looks
at other tokens in some way of its own would then give another result, in silence. So each custom part is tried
beforehand, with stand-ins for the mixers and kernels. A token's output must stay the same:

- to the last bit, when other tokens change. One program on the same numbers rounds alike, so no leak is too weak;
- up to rounding, when its sequence is cut in two and moves to another row. XLA may round by a number's place.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from moejax.decoder.forward import run_layers
from moejax.decoder.inputs import is_traced
from moejax.decoder.programs import call_program
from moejax.decoder.stand_ins import StandInPartition, StandInState
from moejax.digests import array_digest
from moejax.errors import MoejaxError
from moejax.nn.batch import Batch
from moejax.nn.cache import LayerState, mixer_of
from moejax.nn.tree import bound, has_custom_code, value_of

_ROWS, _TOKENS = 4, 8
_ROUNDING = 1e-5  # of a row's norm: a hundred times float32's
_passed: deque[Any] = deque(maxlen=32)  # the latest models, so that each is tried once


class _Trial(NamedTuple):
    """A batch that has some of the original tokens, each at its position, among other tokens."""

    starts: np.ndarray
    stops: np.ndarray
    kept: np.ndarray  # [rows, tokens]: where it has an original token
    row_shift: int = 0  # how many rows down each sequence has moved

    def arranged(self, original: np.ndarray) -> np.ndarray:
        """What belongs to the original tokens, in this trial's rows and columns."""
        rows = np.roll(original, self.row_shift, axis=0)
        return np.stack([np.roll(row, -start, axis=0) for row, start in zip(rows, self.starts, strict=True)])

    def filled(self, original: np.ndarray, others: np.ndarray) -> np.ndarray:
        inputs = others.copy()
        inputs[self.kept] = self.arranged(original)[self.kept]
        return inputs


def _trials() -> list[_Trial]:
    """The first is the original batch. All have one shape, so that one program takes them all."""
    starts, stops = np.zeros(_ROWS, np.int32), np.full(_ROWS, _TOKENS, np.int32)
    trials = [_Trial(starts, stops, np.ones((_ROWS, _TOKENS), bool))]

    # Any two tokens' numbers differ in some bit, so there is a trial in which the one stays and the other changes.
    numbers = np.arange(_ROWS * _TOKENS).reshape(_ROWS, _TOKENS)
    for bit in range(int(numbers.max()).bit_length()):
        trials += [_Trial(starts, stops, (numbers >> bit) % 2 == value) for value in (0, 1)]

    cuts = np.arange(2, 2 + _ROWS, dtype=np.int32)
    for start, stop in ((starts, cuts), (cuts, stops)):
        trials.append(_Trial(start, stop, np.arange(_TOKENS) < (stop - start)[:, None], row_shift=1))
    return trials


def _agrees(trial: _Trial, output: np.ndarray, original: np.ndarray) -> bool:
    kept = trial.kept[..., None]
    found, wanted = np.where(kept, output, 0), np.where(kept, trial.arranged(original), 0)
    if not trial.row_shift:
        return np.array_equal(found, wanted, equal_nan=True)
    errors, sizes = (np.linalg.norm(each, axis=(1, 2)) for each in (found - wanted, wanted))
    return bool((errors > _ROUNDING * sizes).sum() < _ROWS // 2)  # rounding may change one token's experts


def _mixes(partition: Any, trials: Sequence[_Trial], outputs: Sequence[Any]) -> bool:
    on_host = [partition.to_host(output).astype(np.float32).reshape(_ROWS, _TOKENS, -1) for output in outputs]
    return not all(_agrees(trial, output, on_host[0]) for trial, output in zip(trials, on_host, strict=True))


def _start(model: Any, batch: Batch) -> Any:
    return model.start(batch)


def _logits(model: Any, x: Any) -> Any:
    return model.logits(x)


def _angles(batch: Any) -> Any:
    """RoPE's cosines and sines for every token, even if the module left some axes to broadcasting."""
    return jnp.concatenate([jnp.broadcast_to(each, (_ROWS, _TOKENS, *each.shape[-2:])) for each in batch.rotation], -1)


def _with_stand_ins(model: Any) -> Any:
    """Gives the model stand-in kernels and float32 activations, so that no leak is rounded away."""
    runtime = model.runtime
    return bound(model, replace(runtime, partition=StandInPartition(runtime.partition), dtype=jnp.dtype(jnp.float32)))


def _first_part_that_mixes(model: Any) -> str | None:
    config, partition, outer = model.config, model.runtime.partition, model.without_layers()
    rng, trials = np.random.default_rng(0), _trials()
    ids = rng.integers(0, config.vocabulary_size, (2, _ROWS, _TOKENS), np.int32)
    x = rng.standard_normal((2, _ROWS, _TOKENS, config._residual_width), np.float32)
    inputs = partition.replicate([trial.filled(*x) for trial in trials])
    fields: Any = [(trial.filled(*ids), trial.starts, trial.stops) for trial in trials]
    embedded, batches = zip(*(call_program(_start, outer, Batch(*each)) for each in fields), strict=True)

    if has_custom_code(outer):
        if _mixes(partition, trials, embedded):
            return "embed_tokens"
        if _mixes(partition, trials, [_angles(batch) for batch in batches]):
            return "rotary_emb"
        if _mixes(partition, trials, [call_program(_logits, outer, each) for each in inputs]):
            return "the head"
    for layer in model.hooked_layers():
        if has_custom_code(layer.layer):
            state = LayerState(None if mixer_of(layer.layer) is None else StandInState())  # type: ignore[arg-type]
            outputs = [run_layers([layer], each, [state], batch).x for each, batch in zip(inputs, batches, strict=True)]
            if _mixes(partition, trials, outputs):
                return f"layer {layer.options.number}"
    return None


def require_cacheable(model: Any) -> None:
    """`model` is a `Decoder` without edits or routing. Under `jit` nothing can be tried."""
    if not has_custom_code(model):
        return
    if is_traced((model, jnp.zeros(()) + 0)):  # the sum is traced too, even under a `jit` that closes over the model
        return
    values = [array_digest(value_of(node)) for node in model.custom_variables().values()]
    if (key := (jax.tree.structure(model), values)) in _passed:
        return
    if part := _first_part_that_mixes(_with_stand_ins(model)):
        raise MoejaxError(
            f"a module in {part} lets tokens see each other other than through nn.Attention or nn.GatedDeltaNet, so "
            "no cache can serve it; logits, trace and finetune need none"
        )
    _passed.append(key)
