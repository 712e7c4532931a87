"""Which type each weight is to get, and with what importance. All that can be refused is refused here."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from moejax.checkpoints import Checkpoint
from moejax.checkpoints.gguf.names import label_of, latent_part_names, tensor_name
from moejax.checkpoints.imatrix_file import Entry, Imatrix
from moejax.checkpoints.presets import preset_types
from moejax.checkpoints.tensors.validation import MERGED
from moejax.errors import MoejaxError, counted, matching, require_one_of
from moejax.quant import FORMATS, GGUF_FORMATS
from moejax.quant.encode import ENCODED_TYPES, type_named
from moejax.quant.mixes import ALIASES, MIXES, NEED_IMPORTANCE, SHORTER_BLOCKS
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import OUTSIDE_LAYERS, TABLE, WeightName, is_packable

_UNMEASURED = (*OUTSIDE_LAYERS, TABLE)  # these have no importance
REQUANTIZING = "start from float weights, or pass --allow-requantize (allow_requantize=True)"


@dataclass(frozen=True)
class Recipe:
    preset: str | None
    types: Mapping[WeightName, str]
    importance: Mapping[WeightName, Entry] = field(default_factory=dict)
    pinned: Collection[WeightName] = ()  # whose types overrides have set


def preset_named(name: str) -> str:
    preset = ALIASES.get(str(name).upper(), str(name).upper())
    require_one_of("the preset", preset, MIXES)
    return preset


def require_one_request(preset: str | None, size: object, types: object, calibrated: bool) -> None:
    if sum(each is not None for each in (preset, size, types)) != 1:
        raise MoejaxError("give exactly one of a preset such as Q4_K_M, a size such as 12GB, and the types of a plan")
    if size is not None and not calibrated:
        raise MoejaxError("a size needs calibration text, on which to measure what each tensor's error costs")
    if preset is not None:
        preset_named(preset)


def file_type(checkpoint: Checkpoint, recipe: Recipe) -> int:
    """GGUF's `general.file_type`. Without a preset, it is that of a preset built on the commonest type."""
    weights = Counter[str]()
    for name, type_name in recipe.types.items():
        weights[type_name] += math.prod(checkpoint.tensors[name].shape)
    ((commonest, _),) = weights.most_common(1)
    nearest = MIXES.get(recipe.preset or ALIASES.get(commonest, commonest))
    return (nearest or next(mix for mix in MIXES.values() if mix.base == commonest)).file_type


def gguf_names(checkpoint: Checkpoint) -> dict[WeightName, str]:
    return {name: label_of(checkpoint.config, name, tensor.shape) for name, tensor in checkpoint.tensors.items()}


def fits(type_name: str, columns: int) -> bool:
    return type_name in FLOAT_TYPES or columns % FORMATS[type_name].block_size == 0


def _overridden(checkpoint: Checkpoint, overrides: Mapping[str, str]) -> dict[WeightName, str]:
    """The first pattern that matches wins."""
    names, chosen = gguf_names(checkpoint), dict[WeightName, str]()
    matrices = {names[name]: name for name in checkpoint.tensors if is_packable(name[1])}
    for pattern, type_name in reversed(list(overrides.items())):
        found = matching(pattern, matrices, "matrix that is quantized")
        chosen |= dict.fromkeys(map(matrices.__getitem__, found), type_named(type_name))
    return chosen


def fitted(checkpoint: Checkpoint, types: Mapping[WeightName, str]) -> dict[WeightName, str]:
    changed = {}
    for name, type_name in types.items():
        if not fits(type_name, columns := checkpoint.tensors[name].shape[-1]):
            is_head = name[1] == ("embedding" if checkpoint.config.tied_embeddings else "head")
            shorter = "Q8_0" if is_head else SHORTER_BLOCKS.get(type_name, "IQ4_NL")
            changed[name] = shorter if fits(shorter, columns) else "F16"
    if changed:
        name = next(iter(changed))
        shape = checkpoint.tensors[name].shape
        warnings.warn(
            f"{counted(len(changed), 'tensor')} will get another type, because the rows are not whole blocks: "
            f"{label_of(checkpoint.config, name, shape)}, with rows of {shape[-1]}, is {changed[name]} instead of "
            f"{types[name]}",
            stacklevel=2,
        )
    return {**types, **changed}


def _matched_entries(checkpoint: Checkpoint, imatrix: Imatrix) -> dict[WeightName, Entry]:
    # llama-imatrix may also measure the draft head, whose blocks come after the model's and have a "nextn" part.
    drafts = tuple(name.partition("nextn.")[0] for name in imatrix.entries if re.match(r"blk\.\d+\.nextn\.", name))
    entries, spare = {}, dict.fromkeys(name for name in imatrix.entries if not name.startswith(drafts))
    for (layer, role), tensor in checkpoint.tensors.items():
        for part in latent_part_names(layer) if role == "latent_up" else ():  # which stay floats here
            spare.pop(part, None)
        roles = [role, *(merged for merged, parts in MERGED.items() if role in parts)]
        names = [tensor_name(layer, each, stacked=len(tensor.shape) == 3) for each in roles]
        if name := next((name for name in names if name in imatrix.entries), None):
            (sums, counts), shape = imatrix.entries[name], (math.prod(tensor.shape[:-2]), tensor.shape[-1])
            if sums.shape not in (shape, (1, math.prod(shape))):  # an old file may not tell the experts apart
                raise MoejaxError(f"the imatrix is for another model: {name} has shape {sums.shape}, not {shape}")
            entries[layer, role] = Entry(sums.reshape(shape), np.resize(counts, shape[0]))
            spare.pop(name, None)
    if spare:
        raise MoejaxError(f"the imatrix is for another model: this one has no {next(iter(spare))}")
    return entries


def _require_importance(checkpoint: Checkpoint, recipe: Recipe, given: bool) -> None:
    needy, names = NEED_IMPORTANCE | ({"Q2_K"} if recipe.preset == "Q2_K_S" else set()), gguf_names(checkpoint)
    lacking = [
        name
        for name, kind in recipe.types.items()
        if kind in FORMATS and (kind != checkpoint.tensors[name].type_name or name in checkpoint.adapter)
        if name not in recipe.importance and name[1] not in _UNMEASURED
    ]
    if name := next((name for name in lacking if recipe.types[name] in needy), None):
        need = f"{names[name]} is to be {recipe.types[name]}"
        raise MoejaxError(
            f"the imatrix has no entry for {names[name]}, which needs one to be {recipe.types[name]}"
            if given
            else f"{recipe.preset or 'this plan'} needs an imatrix, since {need}; `moejax imatrix` makes one for "
            "`moejax quantize`, which takes calibration text too"
        )
    if given and lacking:
        warnings.warn(
            f"the imatrix has no entry for {counted(len(lacking), 'tensor')}, such as {names[lacking[0]]}", stacklevel=2
        )


def _require_floats(checkpoint: Checkpoint, types: Mapping[WeightName, str], remedy: str) -> None:
    """Refuses to convert quantized matrices, even to floats, which loses nothing but is hardly ever meant."""
    for name, tensor in checkpoint.tensors.items():
        if tensor.type_name in FLOAT_TYPES or not is_packable(name[1]):
            continue
        if name in checkpoint.adapter:
            raise MoejaxError(
                f"the adapter would be merged into {tensor.name}, which is {tensor.type_name}, and rounding the sum "
                f"adds its own error; {remedy}"
            )
        if tensor.type_name != types[name]:
            raise MoejaxError(
                f"{checkpoint.path} is quantized already: {tensor.name} is {tensor.type_name}, and would be "
                f"{types[name]}, which adds its own error; {remedy}"
            )


def _own_types(checkpoint: Checkpoint) -> dict[WeightName, str]:
    """Q8_0 stands in for a type that GGUF lacks, or that cannot be encoded again once an adapter is merged."""
    types = dict(preset_types("Q8_0", checkpoint.config, with_imatrix=False))
    copyable, encodable = {*GGUF_FORMATS, *FLOAT_TYPES}, {*ENCODED_TYPES, *FLOAT_TYPES} - NEED_IMPORTANCE
    for name, tensor in checkpoint.tensors.items():
        kept = FLOAT_TYPES if not is_packable(name[1]) else encodable if name in checkpoint.adapter else copyable
        if types[name] != "F32" and tensor.type_name in kept:
            types[name] = tensor.type_name
    return types


def make_recipe(
    checkpoint: Checkpoint,
    wanted: str | Mapping[WeightName, str] | None,
    imatrix: Imatrix | None = None,
    overrides: Mapping[str, str] | None = None,
    refusal: str | None = None,
    calibrated: bool = False,
) -> Recipe:
    """Chooses types from a preset or a plan. With neither, matrices keep their own types if GGUF has them.

    A `refusal` forbids requantizing, with advice.
    """
    preset = preset_named(wanted) if isinstance(wanted, str) else None
    if preset:
        types = preset_types(preset, checkpoint.config, with_imatrix=calibrated or imatrix is not None)
        types = {name: types[name] for name in checkpoint.tensors}  # a swapped module may have dropped some
    elif isinstance(wanted, Mapping):
        types = dict(wanted)
    else:
        types = _own_types(checkpoint)
    pinned = _overridden(checkpoint, overrides or {})
    types = fitted(checkpoint, types | pinned)
    recipe = Recipe(preset, types, _matched_entries(checkpoint, imatrix) if imatrix else {}, list(pinned))
    if refusal:
        _require_floats(checkpoint, types, refusal)
    if not calibrated:
        _require_importance(checkpoint, recipe, given=imatrix is not None)
    return recipe
