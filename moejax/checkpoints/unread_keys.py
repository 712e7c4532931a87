"""What becomes of the keys that a reader has not asked for. None of them is passed over in silence.

Publishers and training tools add notes of their own, so refusing every unknown key would refuse good files. One whose
name speaks of the computation is refused, one that is plainly a note passes, and any other is named in a warning.
"""

import re
import warnings
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from moejax.checkpoints.opening import printable
from moejax.checkpoints.settings import Settings


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(words.split())})s?(?![a-z])")


_OF_TRAINING_OR_SPEED = _any_word(
    "dropout loss aux jitter freeze frozen initializer checkpointing implementation flash dtype liger"
)
_OF_THE_COMPUTATION = _any_word(
    r"""
    attn attention qkv? kqv kv head causal bidirectional window sliding swa sink alibi mask chunk
    m?rope nope rotary rotat\w+ yarn theta position pos interleaved? hadamard transform permut\w+ reorder\w*
    \w*norm\w* eps epsilon scale scaled scaling factor multiplier \w*softcap\w* capping clip clamp logit bias offset
    act activation swiglu gelu silu relu mlp ffn feed residual parallel layer block loop hidden embed\w* weight
    expert moe router routed routing gate gated gating scoring topk sparse sparsity shared ssm conv linear delta mamba
    pooling pooler classifier diffusion encoder decoder lora adapter tensor layout quant packed
    patch merge pixel crop resize rescale resample mean std frame fps duration mel dither preemphasis
    prefix suffix whitespace lower charsmap add split
    """
)
_OF_A_NOTE = _any_word(
    "name version path url link commit hash date at on by author license note comment description source tag"
)


def require_fixed(settings: Settings, fixed: Mapping[str, Collection[Any]]) -> None:
    """Each of these keys, if it is there, must have one of the values that describe what moejax computes."""
    for key, values in fixed.items():
        if (value := settings.take(key)) is not None and value not in values:
            raise settings.error(key, f"is {value!r:.60}; moejax supports {', '.join(map(str, values))}")


def _matches(key: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, each) for each in patterns)


def judge_unread(
    settings: Settings,
    harmless: Collection[str] = (),
    strict: Collection[str] = (),
    off_at_zero: Collection[str] = ("*",),
) -> None:
    """Call this last. The lists take wildcards.

    Args:
        strict: keys that are about the computation whatever their names.
        off_at_zero: those that ask for nothing when they are zero, false or empty.
    """
    unknown = []
    for key, value in settings.unread().items():
        name = key.lower()
        if _matches(key, harmless) or (not value and _matches(key, off_at_zero)):
            continue
        computes = _matches(key, strict) or "softcap" in name
        if not computes and _OF_TRAINING_OR_SPEED.search(name):
            continue
        if computes or _OF_THE_COMPUTATION.search(name):
            raise settings.error(
                printable(key),
                f"is {value!r:.60}, which moejax does not implement, so its results could be wrong; "
                "if you know that the key changes nothing, remove it",
            )
        if not _OF_A_NOTE.search(name):
            unknown.append(printable(key))
    if unknown:
        warnings.warn(f"{settings.path} has keys that moejax does not know: {', '.join(unknown[:8])}", stacklevel=2)
