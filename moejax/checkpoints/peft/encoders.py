"""The part of a PEFT adapter that is for the encoders, as `all-linear` makes one. It is merged as they are read."""

from dataclasses import replace
from pathlib import Path

from moejax.checkpoints.encoder_files import EncoderFiles, EncoderTensor, StoredEncoders
from moejax.checkpoints.hugging_face.encoder_names import published_name
from moejax.checkpoints.hugging_face.encoders import SENSES
from moejax.checkpoints.peft.layout import PREFIX, Target
from moejax.checkpoints.peft.reader import encoder_prefix, open_weights, read_updates
from moejax.checkpoints.tensors.views import Updated


def _targets(encoders: StoredEncoders, prefix: str, sense: str) -> dict[Target, str]:
    """Each linear layer of one encoder, under the names that it may have there, with our name for it."""
    shapes = getattr(encoders, sense).shapes
    return {
        Target(prefix + published_name(own, encoders.vision, as_omni), shape, is_parameter=False): own
        for own, shape in shapes.items()
        for as_omni in (False, True)
        if len(shape) == 2 and not encoders.tensors[own].arrange
    }


def adapted_encoders(path: Path, files: EncoderFiles) -> EncoderFiles:
    """An update for an encoder that the model lacks changes nothing, and is passed over."""
    settings, pool = open_weights(path)
    prefixes = {found[0]: SENSES.get(found[1]) for found in map(encoder_prefix, pool) if found}
    if not prefixes or not (encoders := files.stored):
        return files
    tensors, adapted = dict(encoders.tensors), False
    for prefix, sense in prefixes.items():
        if not sense or not getattr(encoders, sense):
            continue
        targets = {target: own for target, own in _targets(encoders, prefix, sense).items() if target.is_in(pool)}
        known = {name for target in targets for name in target.tensors}
        for name in (name for name in pool if name.startswith(PREFIX + prefix) and name not in known):
            raise pool.take(name).error("has no place in this model's encoder")
        for target, update in read_updates(settings, pool, list(targets)).items():
            if update.b.any():  # training on text alone leaves it at zero
                own, adapted = targets[target], True
                tensors[own] = EncoderTensor(Updated.of(tensors[own].stored, update))
    merged = replace(encoders, tensors=tensors)
    return EncoderFiles(lambda: merged, stated=files.stated, adapted=True) if adapted else files
