"""The parts of a `ModelConfig` that only some families have."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from moejax.errors import MoejaxError, require_integer, require_kind, require_number, require_one_of
from moejax.kernels.attention import PAGE_TOKENS
from moejax.plain import make_plain

# Far above any real model, and low enough that a damaged file is refused before anything is built.
MAX_LAYERS = 1024
MAX_HEAD = 1024  # heads, and the size of each
MAX_POSITIONS = 1 << 24
_MAX_RANK = 1 << 16
_MAX_TAPS = 16  # fewer than the tokens of a prompt's row
_MAX_HEAD_ROWS = 1 << 28  # so that a remainder has room for another four bits


def _sort_layers(part: Any, what: str) -> None:
    require_kind(f"{what} layers", part.layers, tuple, "a list")
    for layer in part.layers:
        require_integer(f"each of {what} layers", layer, 0, MAX_LAYERS - 1)
    object.__setattr__(part, "layers", tuple(sorted(set(part.layers))))


@dataclass(frozen=True)
class Yarn:
    """YaRN, which stretches RoPE by a `factor` beyond the `original_positions`.

    Attributes:
        beta_fast, beta_slow: The ends of the range of frequencies that are blended.
        truncate: Whether that range is rounded to whole pairs.
        attention_factor: The default is 1 + 0.1 ln(factor).
        mscale_all_dim: Latent attention scales its scores by (1 + 0.1 mscale_all_dim ln(factor)) ** 2.
    """

    factor: float
    original_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None
    truncate: bool = True
    mscale_all_dim: float = 0.0

    def __post_init__(self) -> None:
        make_plain(self)
        require_number("YaRN's factor", self.factor, 1, 1e6)
        require_integer("YaRN's original length", self.original_positions, 1, MAX_POSITIONS)
        for name in ("beta_fast", "beta_slow", "attention_factor"):
            if getattr(self, name) is not None:
                require_number(f"YaRN's {name}", getattr(self, name), 1e-6, 1e6)
        require_number("YaRN's mscale_all_dim", self.mscale_all_dim, 0, 1e3)

    def _gain(self, mscale: float = 1) -> float:
        return 1 + 0.1 * mscale * math.log(self.factor)

    @property
    def _amplitude(self) -> float:
        return self.attention_factor or self._gain()


@dataclass(frozen=True, kw_only=True)
class DeltaNet:
    """The `layers` whose mixer is Gated DeltaNet.

    Attributes:
        key_head_count, value_head_count, key_size, value_size: Its sizes.
        taps: The length of its convolution.
        gate: "silu" or "sigmoid", on its output.
    """

    layers: tuple[int, ...]
    key_head_count: int
    value_head_count: int
    key_size: int
    value_size: int
    taps: int = 4
    gate: str = "silu"

    def __post_init__(self) -> None:
        make_plain(self)
        _sort_layers(self, "the delta rule's")
        for name in ("key_head_count", "value_head_count", "key_size", "value_size"):
            require_integer(f"the delta rule's {name}", getattr(self, name), 1, MAX_HEAD)
        require_integer("the convolution's taps", self.taps, 2, _MAX_TAPS)
        require_one_of("the delta rule's gate", self.gate, ("silu", "sigmoid"))
        if self.value_head_count % self.key_head_count:
            raise MoejaxError(
                f"{self.value_head_count} value heads cannot share {self.key_head_count} key heads equally"
            )

    @property
    def _group(self) -> int:
        """Value heads for each key head."""
        return self.value_head_count // self.key_head_count

    @property
    def _key_width(self) -> int:
        return self.key_head_count * self.key_size

    @property
    def _value_width(self) -> int:
        return self.value_head_count * self.value_size

    @property
    def _channels(self) -> int:
        """The convolution's channels: all queries, all keys and all values."""
        return 2 * self._key_width + self._value_width


@dataclass(frozen=True, kw_only=True)
class SlidingWindow:
    """In these `layers` a token sees only the last `size` tokens, itself included."""

    size: int
    layers: tuple[int, ...]

    def __post_init__(self) -> None:
        make_plain(self)
        require_integer("the window's size", self.size, 1, MAX_POSITIONS)
        _sort_layers(self, "the window's")


@dataclass(frozen=True, kw_only=True)
class ClampedSwiGLU:
    """Experts compute `(clip(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`, where g is `min(gate, limit)`."""

    limit: float = 7.0
    alpha: float = 1.702

    def __post_init__(self) -> None:
        make_plain(self)
        require_number("SwiGLU's limit", self.limit, 1e-6, 1e9)
        require_number("SwiGLU's alpha", self.alpha, 1e-3, 1e3)


@dataclass(frozen=True, kw_only=True)
class Latents:
    """Latent attention's sizes. The config's `head_size` is a query's, and RoPE turns its last `rotary_size`.

    Attributes:
        size, value_size: The sizes of the latent, and of a head's value.
        query_rank: The size of the queries' bottleneck, if they have one.
    """

    size: int
    value_size: int
    query_rank: int = 0

    def __post_init__(self) -> None:
        make_plain(self)
        require_integer("a latent's size", self.size, 1, _MAX_RANK)
        require_integer("the latents' value_size", self.value_size, 1, MAX_HEAD)
        require_integer("the latents' query_rank", self.query_rank, 0, _MAX_RANK)


@dataclass(frozen=True, kw_only=True)
class HyperConnections:
    """The residual has `count` streams, which each block reads through gates of rank `rank`."""

    count: int
    rank: int

    def __post_init__(self) -> None:
        make_plain(self)
        require_integer("the number of residual streams", self.count, 2, 64)
        require_integer("the hyper-connections' rank", self.rank, 1, _MAX_RANK)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Sparse attention, whose indexer has `head_count` heads of `head_size`.

    A token sees `budget` tokens in its best blocks of `block_size`, and its own unfinished block.
    """

    head_count: int
    head_size: int
    budget: int
    block_size: int = 4

    def __post_init__(self) -> None:
        make_plain(self)
        for name in ("head_count", "head_size"):
            require_integer(f"the indexer's {name}", getattr(self, name), 1, MAX_HEAD)
        require_integer("the indexer's block_size", self.block_size, 1, 64)
        require_integer("the indexer's budget", self.budget, self.block_size, MAX_POSITIONS)
        if PAGE_TOKENS % self.block_size or self.budget % self.block_size:
            raise MoejaxError(
                f"the indexer's block_size must be a power of two that divides its budget, {self.budget:,}, "
                f"and not {self.block_size}"
            )


@dataclass(frozen=True, kw_only=True)
class NGrams:
    """The table in which one `layer` looks up each token's last 2, 3, ... tokens.

    Attributes:
        multipliers: One for the token, and one for each before it. An n-gram's hash is the xor of their products.
        head_rows: Each head's number of rows, with those of bigrams first. A head takes the hash modulo that.
        row_size, taps: The length of a row, and of the convolution.
        end_id: The token that no n-gram reaches across.
    """

    layer: int
    multipliers: tuple[int, ...]
    head_rows: tuple[int, ...]
    row_size: int
    end_id: int
    taps: int = 4

    def __post_init__(self) -> None:
        make_plain(self)
        require_integer("the n-grams' layer", self.layer, 0, MAX_LAYERS - 1)
        for name, most in (("multipliers", 2**63 - 1), ("head_rows", _MAX_HEAD_ROWS)):
            require_kind(f"the n-grams' {name}", getattr(self, name), tuple, "a list")
            for number in getattr(self, name):
                require_integer(f"each of the n-grams' {name}", number, 1, most)
        require_integer("the length of the longest n-gram", len(self.multipliers), 2, 8)
        require_integer("the n-grams' heads", len(self.head_rows), 1, MAX_HEAD)
        if len(self.head_rows) % (orders := len(self.multipliers) - 1):
            raise MoejaxError(f"{len(self.head_rows)} heads cannot be shared equally by n-grams of {orders} lengths")
        require_integer("the rows of the n-gram table", self._rows, 1, 2**31 - 1)
        require_integer("the n-grams' row_size", self.row_size, 1, _MAX_RANK)
        require_integer("the n-grams' end_id", self.end_id, 0, 1 << 22)
        require_integer("the n-grams' taps", self.taps, 2, _MAX_TAPS)

    @property
    def _rows(self) -> int:
        return sum(self.head_rows)

    @property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(self.head_rows[:-1])]

    @property
    def _heads_per_length(self) -> int:
        return len(self.head_rows) // (len(self.multipliers) - 1)

    @property
    def _width(self) -> int:
        return len(self.head_rows) * self.row_size
