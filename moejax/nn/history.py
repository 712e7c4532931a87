"""What a block knew of the last few tokens."""

from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Shaped

from moejax.nn.cache import Auxiliary
from moejax.nn.context import Context
from moejax.parallel import Splits

LONGEST_DRAFT = 31  # tokens


class History(Auxiliary):
    """Gives each token what the tokens at these `distances` before it had.

    Its state is a ring. That is longer than the distances by a draft, so a rejected draft needs no undoing.
    """

    _recurrent, _by_head = True, False

    def __init__(self, name: str, distances: Sequence[int], width: int, dtype: str) -> None:
        self.name, self.distances, self.width, self.dtype = name, tuple(distances), width, dtype

    def __call__(self, x: Shaped[Array, "batch tokens width"], ctx: Context, before_start: int = 0) -> list[Array]:
        """Returns an array like `x` for each distance. Positions before the first token hold `before_start`."""
        batch, look_back = ctx.batch, self.runtime.partition.look_back
        earlier = ctx._recall(
            self, partial(look_back, batch.padding_last(x), self.distances, before_start, batch.cache_index)
        )
        return list(map(batch.as_given, earlier))

    def _state_shapes(self, splits: Splits, sequences: int, capacity: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((sequences, max(self.distances) + LONGEST_DRAFT + 1, self.width), self.dtype)
