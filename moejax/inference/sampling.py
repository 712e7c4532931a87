"""Choosing the next token. Settings are arrays, so changing one compiles nothing."""

from collections.abc import Callable, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float32, Int32, UInt8

from moejax.errors import require_integer, require_number
from moejax.inference.top_k import TOP_K, TopK, best_by_ranking, best_first, log_total_by_groups
from moejax.jax_settings import numpy_rules
from moejax.kernels.formulas import Formulas
from moejax.parallel import Partition
from moejax.plain import make_plain
from moejax.program_cache import keeping_programs

_IN_PROMPT = 0.5  # added to the count of each token that is in the prompt
_BARRED = -1  # added to the count of each token that may not be drawn yet
NOT_FINITE = -1  # the token that stands for logits gone wrong


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in transformers' order: penalties, temperature, top-k, top-p, min-p."""

    temperature: float = 0.7  # 0 is greedy
    top_k: int = 20  # 0 is off
    top_p: float = 0.8
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # for tokens in the prompt or the reply
    presence_penalty: float = 0.0  # for tokens in the reply
    frequency_penalty: float = 0.0  # for each time in the reply
    seed: int | None = None

    def __post_init__(self) -> None:
        make_plain(self)
        require_number("temperature", self.temperature, 0, 1e6)
        require_integer("top_k", self.top_k, 0, 2**31 - 1)
        require_number("top_p", self.top_p, 0, 1)
        require_number("min_p", self.min_p, 0, 1)
        require_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        require_number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        require_number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)
        if self.seed is not None:
            require_integer("seed", self.seed, 0, 2**64 - 1)


class Sampled(NamedTuple):
    tokens: Int32[Array, " rows"]
    logprobs: Float32[Array, " rows"]  # the model's own, before any settings
    log_totals: Float32[Array, " rows"]  # of the logits


class _RowSettings(NamedTuple):
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    uniform: Array  # this token's random number, in [0, 1)


def _draw(best: TopK, row: _RowSettings, unrolled: bool) -> tuple[Int32[Array, ""], Bool[Array, ""]]:
    """Draws from the best tokens, and says whether that is settled, or the others could have mattered."""
    (ids, odds, before, everything), count, limited = best, len(best.ids), row.top_k > 0
    last = jnp.where(limited, jnp.minimum(row.top_k, count), count).astype(jnp.int32) - 1
    total = jnp.where(limited, before[last] + odds[last], everything)
    limit = jnp.where(row.top_p == 1, jnp.inf, row.top_p * total)

    def summed(term: Callable[[Any], Array]) -> Array:
        """Unrolled, XLA fuses it with its neighbours, which saves a GPU three launches. It is slow to trace."""
        return reduce(jnp.add, map(term, range(count))) if unrolled else term(jnp.arange(count)).sum()

    def kept(place: Any) -> Array:
        return (odds[place] >= row.min_p) & (odds[place] > 0) & (place <= last) & (before[place] < limit)

    untruncated = ~limited & (row.top_p == 1) & (row.min_p == 0)
    mass = summed(lambda place: odds[place] * kept(place))
    target = row.uniform * jnp.where(untruncated, total, mass)
    reached = summed(lambda place: (kept(place) & (before[place] <= target)).astype(jnp.int32))
    settled = jnp.where(limited, row.top_k <= count, ~kept(count - 1) | (untruncated & (target < mass)))
    finite = jnp.isfinite(everything)
    return jnp.where(finite, ids[jnp.maximum(reached - 1, 0)], NOT_FINITE), settled | ~finite


def _penalised(logits: Array, token_counts: Array, row: _RowSettings) -> Array:
    penalised = jnp.where(logits > 0, logits / row.repetition_penalty, logits * row.repetition_penalty)
    logits, counts = jnp.where(token_counts > 0, penalised, logits), jnp.floor(token_counts)
    return logits - (row.presence_penalty * (counts > 0) + row.frequency_penalty * counts)


def _choose(top_k: Callable[..., TopK], logits: Array, token_counts: Array, row: _RowSettings) -> tuple[Array, Array]:
    logits = jnp.where(token_counts < 0, -jnp.inf, logits)
    return _draw(top_k(logits, jnp.maximum(row.temperature, 1e-10)), row, unrolled=top_k is best_by_ranking)


def _row_by_row(formulas: Formulas, token_counts: Array, logits: Array, table: Array) -> Array:
    """For a CPU or a TPU, where a branch skips whatever a row does not need."""

    def draw(logits: Array, line: Array) -> Array:
        row, counts = _RowSettings(*line[1:]), token_counts[line[0].astype(jnp.int32)]
        has_penalties = (row.repetition_penalty != 1) | (row.presence_penalty != 0) | (row.frequency_penalty != 0)
        logits = lax.cond(has_penalties, _penalised, lambda logits, *_: logits, logits, counts, row)

        def from_the_best(count: int) -> tuple[Array, Array]:
            return _choose(partial(best_first, formulas, count), logits, counts, row)

        token, settled = from_the_best(TOP_K)
        return lax.cond(settled, lambda: token, lambda: from_the_best(len(logits))[0])

    return lax.map(
        lambda row: lax.cond(row[1][0] < len(token_counts), draw, lambda *_: jnp.int32(0), *row), (logits, table)
    )


def _all_rows_at_once(formulas: Formulas, token_counts: Array, logits: Array, table: Array) -> Array:
    """The branch is taken on the device, inside the CUDA graph."""

    def choose(top_k: Callable[..., TopK]) -> tuple[Array, Array]:
        def draw(logits: Array, line: Array) -> tuple[Array, Array]:
            row, counts = _RowSettings(*line[1:]), token_counts[line[0].astype(jnp.int32)]
            return _choose(top_k, _penalised(logits, counts, row), counts, row)

        return jax.vmap(draw)(logits, table)

    tokens, settled = choose(best_by_ranking)
    settled |= table[:, 0] >= len(token_counts)
    sorting = partial(best_first, formulas, logits.shape[1])
    return lax.cond(settled.all(), lambda: tokens, lambda: jnp.where(settled, tokens, choose(sorting)[0]))


@jax.jit(donate_argnums=2, static_argnums=(5, 6))
@numpy_rules()
def sample(
    logits: Array, adjusted: Array, token_counts: Array, latest: Array, table: Array, on_gpu: bool, formulas: Formulas
) -> tuple[Sampled, Array, Array]:
    """Tokens are drawn from the `adjusted` logits, and scored by the model's own.

    A line of the table is a row's slot, past the last if it takes no token, and then its settings.
    """
    tokens = (_all_rows_at_once if on_gpu else _row_by_row)(formulas, token_counts, adjusted, table)
    slots = table[:, 0].astype(jnp.int32)
    # In halves, since XLA makes one launch of a scatter, but three of a single update.
    token_counts = token_counts.at[slots.repeat(2), tokens.repeat(2)].add(0.5, mode="drop", wrap_negative_indices=False)
    changes = jnp.where(slots[:, None] == jnp.arange(len(latest)), tokens[:, None] - latest, 0)
    log_totals = jax.vmap(log_total_by_groups)(logits) if on_gpu else formulas.logsumexp(logits)
    logprobs = logits[jnp.arange(len(logits)), tokens] - log_totals
    return Sampled(tokens, logprobs, log_totals), token_counts, latest + changes.sum(axis=0, dtype=jnp.int32)


@jax.jit(donate_argnums=0)
@numpy_rules()
def _with_row(by_slot: Array, slot: Array, row: Array) -> Array:
    return by_slot.at[slot].set(row)


@jax.jit
@numpy_rules()
def _biased(logits: Array, biases: Array, table: Array) -> Array:
    return logits + biases.at[table[:, 0].astype(jnp.int32)].get(mode="fill", fill_value=0)


@jax.jit
@numpy_rules()
def _masked(logits: Array, allowed: UInt8[Array, "rows bytes"]) -> Array:
    """Masks by adding -inf, so that logits which are NaN stay NaN."""
    bits = jnp.unpackbits(allowed, axis=1, count=logits.shape[1], bitorder="little")
    return logits + jnp.where(bits, 0, -jnp.inf)


@jax.jit(donate_argnums=0)
@numpy_rules()
def _unbar(token_counts: Array, slot: Array) -> Array:
    return token_counts.at[slot].add(jnp.where(token_counts[slot] < 0, jnp.float32(-_BARRED), jnp.float32(0)))


@jax.jit
@numpy_rules()
def _taken(logits: Array, rows: Array) -> Array:
    return logits[rows]


def rows_at(
    logits: Float32[Array, "_ vocabulary"], rows: Sequence[int], height: int
) -> Float32[Array, "height vocabulary"]:
    """Takes these rows of the logits, padded to a height for which the sampler has been compiled."""
    return _taken(logits, np.array([*rows, *[0] * (height - len(rows))], np.int32))


Allowed = Sequence[Bool[np.ndarray, " tokens"] | None]  # by row. None allows every token


class Sampler:
    """The state of the reply in each slot. Random numbers come from the host, so a seed means the same everywhere."""

    def __init__(self, slots: int, vocabulary: int, partition: Partition) -> None:
        self._partition, self._seeds = partition, np.random.default_rng(partition.random_seed())
        self._replies: dict[int, tuple[list[float], np.random.Generator]] = {}
        self._barred_for: dict[int, int] = {}  # by slot, how many more tokens
        self._biased_slots: set[int] = set()
        self._token_counts, self.latest = partition.replicate(
            (np.zeros((slots, vocabulary), "f"), np.zeros(slots, np.int32))
        )

    @cached_property
    def _biases(self) -> Float32[Array, "slots vocabulary"]:
        return self._partition.replicate(np.zeros(self._token_counts.shape, np.float32))

    @keeping_programs()
    def begin(
        self,
        slot: int,
        settings: Sampling,
        prompt: Int32[np.ndarray, " tokens"],
        end_ids: Set[int] = frozenset(),
        min_tokens: int = 0,
        logit_bias: Sequence[tuple[int, float]] = (),
    ) -> None:
        """None of the first `min_tokens` is one of `end_ids`."""
        values = vars(settings) | ({"top_k": 1} if settings.temperature == 0 else {})
        rng = self._seeds.spawn(1)[0] if settings.seed is None else np.random.default_rng(settings.seed)
        self._replies[slot] = [values[name] for name in _RowSettings._fields[:-1]], rng
        self._barred_for[slot] = min_tokens
        counts = np.zeros(self._token_counts.shape[1], np.float32)
        counts[prompt] = _IN_PROMPT
        counts[[id_ for id_ in end_ids if min_tokens and id_ < len(counts)]] += _BARRED
        self._token_counts = _with_row(self._token_counts, np.int32(slot), counts)
        if logit_bias or slot in self._biased_slots:
            biases = np.zeros_like(counts)
            biases[[id_ for id_, _ in logit_bias]] = [amount for _, amount in logit_bias]
            self._biases = _with_row(self._biases, np.int32(slot), biases)
        (self._biased_slots.add if logit_bias else self._biased_slots.discard)(slot)

    @keeping_programs()
    def warm_up(self, heights: Iterable[int] = ()) -> None:
        """Compiles what `prepare` does not, and for logits of these `heights` what biases and grammars need."""
        for rows in heights:
            logits = self._any_logits(rows)
            _masked(_biased(logits, self._biases, self._table(rows, [])), self._packed(rows, []))
        self.begin(0, Sampling(), np.zeros(0, np.int32))
        self._token_counts = _unbar(self._token_counts, np.int32(0))

    @keeping_programs()
    def prepare(self, rows: int) -> None:
        """Compiles for logits of so many rows."""
        self(self._any_logits(rows), [])

    def _any_logits(self, rows: int) -> Float32[Array, "rows vocabulary"]:
        return self._partition.replicate(np.zeros((rows, self._token_counts.shape[1]), np.float32))

    def _table(self, rows: int, slots: Sequence[int | None]) -> Float32[np.ndarray, "rows columns"]:
        """Builds the table that `sample` takes. Each slot draws its next random number."""
        table = np.full((rows, 1 + len(_RowSettings._fields)), len(self._token_counts), np.float32)
        for line, slot in zip(table, slots, strict=False):
            if slot is not None:
                settings, rng = self._replies[slot]
                line[:] = slot, *settings, rng.random(dtype=np.float32)
        return table

    def _packed(self, rows: int, allowed: Allowed) -> UInt8[np.ndarray, "rows bytes"]:
        bits = np.ones((rows, self._token_counts.shape[1]), bool)
        for line, own in zip(bits, allowed, strict=False):
            if own is not None:
                line[: len(own)], line[len(own) :] = own[: len(line)], False
        return np.packbits(bits, axis=1, bitorder="little")

    def __call__(
        self, logits: Float32[Array, "rows vocabulary"], slots: Sequence[int | None], allowed: Allowed = ()
    ) -> Sampled:
        """A token for each row that has a slot. `latest` keeps them by slot."""
        table, adjusted = self._table(len(logits), slots), logits
        if not self._biased_slots.isdisjoint(slots):
            adjusted = _biased(adjusted, self._biases, table)
        if any(own is not None for own in allowed):
            adjusted = _masked(adjusted, self._packed(len(logits), allowed))
        on_gpu = self._partition.device.platform == "gpu"
        result, self._token_counts, self.latest = sample(
            logits, adjusted, self._token_counts, self.latest, table, on_gpu, self._partition.formulas
        )
        if on_gpu:
            jax.copy_to_host_async(result)  # or reading them would be three round trips, one after another
        for slot in slots:
            if slot is not None and self._barred_for[slot]:
                self._barred_for[slot] -= 1
                if not self._barred_for[slot]:
                    self._token_counts = _unbar(self._token_counts, np.int32(slot))
        return result
