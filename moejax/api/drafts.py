"""From `draft=`, as users give it, to what makes an engine's drafter."""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from moejax.api.model_loader import ModelLoader
from moejax.checkpoints.draft.files import HeadWeights, weights_to_run
from moejax.checkpoints.draft.head import DraftHead
from moejax.compress.on_load import read_as
from moejax.decoder import Decoder
from moejax.decoder.building import build, has_packed
from moejax.errors import MoejaxError
from moejax.inference.drafts import HeadDrafter, LookupDrafter, MakeDrafter, ModelDrafter
from moejax.inference.drafts.lengths import StepCosts
from moejax.inference.runner import Runner
from moejax.models.draft_head import DraftHeadModel
from moejax.models.family import Outline
from moejax.nn.tree import has_custom_code
from moejax.quant import FORMATS
from moejax.roles import WeightName, is_packable

_SMALLEST_STEP = 64 << 20  # bytes. A quicker model would not earn back the time that checking drafts takes to compile
_SHARED: tuple[WeightName, ...] = ((None, "embedding"), (None, "head"))
_heads: WeakKeyDictionary[DraftHead, tuple[Any, Decoder]] = WeakKeyDictionary()  # the latest load of each


def _drafts_unasked(model: Decoder) -> bool:
    """Only where no draft can change a bit of the reply, or be seen by the user's own code."""
    runtime = model.runtime
    is_invariant = (
        runtime.kernels.backend == "cpu" and ModelLoader.of(model).mesh is None and runtime.dtype == "float32"
    )
    return is_invariant and not model.edits and not has_custom_code(model) and StepCosts(model).of() >= _SMALLEST_STEP


def _load_head(model: Decoder, stored: HeadWeights) -> Decoder:
    """Without the weights that it shares. Beside a packed model, its floats are packed too."""
    packs = has_packed(model.weights())
    types = {}
    for name, tensor in stored.tensors.items():
        types[name] = tensor.type_name if is_packable(name[1]) else "F32"
        if packs and is_packable(name[1]) and tensor.type_name not in FORMATS and tensor.shape[-1] % 32 == 0:
            types[name] = "Q8_0"
    runtime, weights = ModelLoader.of(model).read(
        Outline(stored.config, types),
        lambda name, part: read_as(stored.tensors[name], types[name], part),
        "the draft head",
    )
    splits, borrowed = runtime.partition.splits, {name[1] for name in _SHARED if name not in types}
    splits = replace(splits, roles=splits.roles - borrowed | model.runtime.partition.splits.roles & borrowed)
    runtime = replace(runtime, partition=replace(runtime.partition, splits=splits))
    custom = {path: read_as(tensor, "F32", None) for path, tensor in stored.custom.items()}
    return build(DraftHeadModel, runtime, weights, custom=custom)


def head_model(model: Decoder, head: DraftHead | None) -> Decoder:
    if head is not None and (model.config.streams or model.config.latents):
        raise MoejaxError(f"the draft head of the family {model.config.family} is not implemented; use draft='lookup'")
    if head is None or model.config.delta is None:
        raise MoejaxError("this model has no draft head; draft='lookup' needs none, or give another model")
    stored = weights_to_run(head, model.config)
    if head not in _heads or _heads[head][0] != model.runtime:
        _heads[head] = model.runtime, _load_head(model, stored)
    weights = model.weights()
    shared = {name: weights[name] for name in _SHARED if name in weights and name not in stored.tensors}
    return _heads[head][1].with_weights(shared)


def drafter_for(draft: str | Runner | None, model: Decoder, head: DraftHead | None) -> MakeDrafter | None:
    if draft is None:
        return None
    if not (isinstance(draft, Runner) or (isinstance(draft, str) and draft in ("auto", "lookup", "head"))):
        raise MoejaxError(f"draft must be 'auto', 'lookup', 'head', another model or None, not {draft!r:.60}")
    if draft == "auto":
        return partial(LookupDrafter, optional=True) if _drafts_unasked(model) else None
    if any(edit.first_state is not None for edit in model.edits):
        raise MoejaxError("an edit with `state` cannot forget the tokens of a wrong draft; give draft=None")
    if isinstance(draft, Runner):
        return partial(ModelDrafter, draft)
    return LookupDrafter if draft == "lookup" else partial(HeadDrafter, Runner(head_model(model, head)))
