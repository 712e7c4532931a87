"""Whether a model with the user's own code can be run with a cache.

A cache takes a sequence in pieces, and only the stock mixers carry a state from one to the next. A module that looks
at other tokens in some way of its own would then give another result, in silence. So that is tried beforehand: each
custom part takes some sequences whole, and then in halves.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from moejax.decoder.forward import HookedLayer, run_layers
from moejax.decoder.inputs import is_traced
from moejax.decoder.programs import call_program
from moejax.digests import array_digest
from moejax.errors import MoejaxError
from moejax.nn.batch import Batch
from moejax.nn.cache import LayerState, mixer_of
from moejax.nn.tree import has_custom_code, value_of

_ROWS, _TOKENS = 3, 4
_HALF = _TOKENS // 2
_TOLERANCE = 0.02  # several times what rounding to bfloat16 gives
_passed: deque[Any] = deque(maxlen=32)  # the latest models, so that each is tried once


def _start(model: Any, batch: Batch) -> Any:
    return model.start(batch)


def _logits(model: Any, x: Any) -> Any:
    return model.logits(x)


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """The whole, and each half. They have one shape, so that one program takes them all and rounds alike."""
    padding = np.zeros_like(array[:, :_HALF])
    return [array, *(np.concatenate([half, padding], axis=1) for half in np.split(array, 2, axis=1))]


def _differ(outputs: Iterable[np.ndarray], given: Any = 0) -> bool:
    """In most rows, since rounding may change one token's experts. `given` is what the part only added to."""
    whole, first, second = outputs
    joined = np.concatenate([first[:, :_HALF], second[:, :_HALF]], axis=1)
    errors, sizes = (np.linalg.norm(each.reshape(_ROWS, -1), axis=1) for each in (joined - whole, whole - given))
    return bool((errors > _TOLERANCE * sizes).sum() > _ROWS // 2)


def _through_layer(layer: HookedLayer, inputs: Sequence[Any], batches: Sequence[Batch]) -> list[Any]:
    mixer = mixer_of(layer.layer)
    empty = LayerState(None if mixer is None else mixer._empty_state(_ROWS, 2 * _TOKENS))
    whole, first = (run_layers([layer], inputs[index], [empty], batches[index]) for index in range(2))
    return [whole.x, first.x, run_layers([layer], inputs[2], first.states, batches[2]).x]


def _first_part_that_differs(model: Any, to_host: Callable[[Any], np.ndarray]) -> str | None:
    rng, outer = np.random.default_rng(0), model.without_layers()
    ids = rng.integers(0, model.config.vocabulary_size, (_ROWS, _TOKENS), np.int32)
    x = rng.standard_normal((_ROWS, _TOKENS, model.config.hidden_size), np.float32)
    starts, stops = np.int32([[0, 0, _HALF], [_TOKENS, _HALF, _TOKENS]])[..., None].repeat(_ROWS, axis=-1)
    fields: Any = zip(_pieces(ids), starts, stops, strict=True)
    embedded, batches = zip(*(call_program(_start, outer, Batch(*each)) for each in fields), strict=True)
    if _differ(map(to_host, embedded)):
        return "embed_tokens"
    inputs = model.runtime.partition.replicate(_pieces(x))
    for layer in model.hooked_layers():
        if has_custom_code(layer.layer) and _differ(map(to_host, _through_layer(layer, inputs, batches)), given=x):
            return f"layer {layer.options.number}"
    if has_custom_code(outer) and _differ(to_host(call_program(_logits, outer, piece)) for piece in inputs):
        return "the head"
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
    if part := _first_part_that_differs(model, model.runtime.partition.to_host):
        raise MoejaxError(
            f"a module in {part} lets tokens see each other other than through nn.Attention or nn.GatedDeltaNet, so "
            "no cache can serve it; logits, trace and finetune need none"
        )
    _passed.append(key)
