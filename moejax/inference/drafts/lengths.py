"""How long a draft should be. Costs are worked out and never timed, so the processes of a job agree on them."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import Float64

from moejax.decoder import Decoder
from moejax.inference.kv_cache import KVCache
from moejax.quant import FORMATS
from moejax.quant.adapted import base_of
from moejax.quant.packed import offloaded_in, stored_bytes, type_name

# Multiplications by packed weights in the time that a byte takes to read. A CPU's is that of two cores with AVX2: more
# cores only make drafts cheaper than this expects.
_PRODUCTS_PER_BYTE = {"cpu": 5.0, "gpu": 50.0, "tpu": 50.0}
_FLOAT_PRODUCT = 3  # on a CPU, in products by packed weights
_CHECKING = 0.1  # of a plain step, for running a layer at a time
_LEAST_CHANCE = 0.15  # of a token that is worth weighing
_LEAST_GAIN = 1.1  # that is expected of an optional draft, which leaves room for a wrong estimate
_MEMORY = 0.98  # how much of a track record is left after each step
_PRIOR_MISSES = 1.5  # how much evidence a drafter's own guess of its risks counts as


def height_for(lengths: Sequence[int], cache: KVCache) -> int | None:
    """The height of the step that checks these drafts: 0 if there are none, and None if they fit in no step."""
    rows = sum(length // cache.draft_tokens + 1 for length in lengths) if any(lengths) else 0
    return next((height for height in (0, *cache.heights[cache.draft_tokens]) if height >= rows), None)


class StepCosts:
    """Estimates what steps cost, in bytes read from memory. Arithmetic counts as the bytes that take as long."""

    def __init__(self, model: Decoder) -> None:
        config, platform = model.config, model.runtime.partition.device.platform
        float_product = _FLOAT_PRODUCT if platform == "cpu" else 1
        self._expert_share = max(model.routing.counts(config), default=0) / max(1, config.expert_count)
        self._bytes, self._products = {"dense": 0.0, "experts": 0.0}, {"dense": 0.0, "experts": 0.0}
        for (_, role), weight in model.weights().items():
            if weight is not None and (role != "embedding" or config.tied_embeddings):
                kind = "experts" if len(weight.shape) == 3 else "dense"
                price = 1 if type_name(base_of(weight)) in FORMATS else float_product
                self._bytes[kind] += sum(array.nbytes for array in jax.tree.leaves(weight))
                self._bytes[kind] += sum(stored_bytes(each.type_name, each.shape) for each in offloaded_in(weight))
                self._products[kind] += price * math.prod(weight.shape) / _PRODUCTS_PER_BYTE[platform]
        # For each token in the cache.
        layers = config.layer_count - len(config.recurrent_layers)
        self._bytes["keys"] = 2 * layers * config.key_head_count * config.head_size * model.runtime.cache_dtype.itemsize
        self._products["keys"] = 2 * layers * config.head_count * config.head_size * float_product
        self._products["keys"] /= _PRODUCTS_PER_BYTE[platform]

    def of(self, sequences: int = 1, tokens: int = 1, padded_tokens: int = 1, context: float = 0) -> float:
        """Tokens share the dense weights, but each brings experts of its own. Reading and multiplying overlap."""
        read = 1 - (1 - self._expert_share) ** tokens
        parts = (
            (self._bytes["dense"], self._products["dense"] * padded_tokens),
            (self._bytes["experts"] * read, self._products["experts"] * self._expert_share * tokens),
            (self._bytes["keys"] * context * sequences, self._products["keys"] * context * tokens),
        )
        return sum(math.hypot(*part) for part in parts)

    def with_drafts(self, lengths: Sequence[int], context: float, cache: KVCache) -> float:
        """The cost of a step that checks these drafts, which is infinite if no step has room for them."""
        count, height = len(lengths), height_for(lengths, cache)
        if height == 0:
            return self.of(count, count, cache.height(count, 1), context)
        if height is None:
            return math.inf
        padded = height * cache.draft_tokens
        replaying = 4 * cache.irreversible_bytes * count / cache.count
        return self.of(count, count + sum(lengths), padded, context) + _CHECKING * self.of() + replaying


class TrackRecord:
    """How often one reply's drafts have lately been wrong, beside how often their drafter expected."""

    def __init__(self) -> None:
        self._misses = self._expected_misses = 0.0
        self._risks = np.zeros(0)

    def chances(self, risks: Float64[np.ndarray, " tokens"]) -> list[float]:
        """The chance that each token is accepted. Each call fades the record, so a drafter that gave up tries again."""
        self._risks = risks
        self._misses *= _MEMORY
        self._expected_misses *= _MEMORY
        surprise = (self._misses + _PRIOR_MISSES) / (self._expected_misses + _PRIOR_MISSES)
        return np.cumprod(np.maximum(1 - surprise * risks, 0)).tolist()

    def note(self, accepted: int, rejected: bool) -> None:
        self._misses += rejected
        self._expected_misses += float(self._risks[: accepted + rejected].sum())


def expected_tokens(chances: Sequence[Sequence[float]], lengths: Sequence[int]) -> float:
    """The expected number of tokens from one step, over all its sequences."""
    return len(lengths) + sum(sum(own[:length]) for own, length in zip(chances, lengths, strict=True))


def best_lengths(
    chances: Sequence[Sequence[float]], cost: Callable[[Sequence[int]], float], at_least: int
) -> list[int]:
    """The draft lengths that should give the most tokens for their cost. The likeliest tokens are added first."""
    lengths = [min(at_least, len(own)) for own in chances]
    further = [
        (chance, index)
        for index, own in enumerate(chances)
        for chance in own[lengths[index] :]
        if chance >= _LEAST_CHANCE
    ]
    if not further:
        return lengths
    tokens = expected_tokens(chances, lengths)
    best, best_rate = list(lengths), tokens / cost(lengths) * (1 if any(lengths) else _LEAST_GAIN)
    for chance, index in sorted(further, reverse=True):
        lengths[index] += 1
        tokens += chance
        if not (rate := tokens / cost(lengths)):  # no step has room for these, or for longer ones
            break
        if rate > best_rate:
            best, best_rate = list(lengths), rate
    return best
