"""Compiling a function once for each kind of operands that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jax
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.parallel import Partition
from moejax.parallel.watchdog import run_watched


@dataclass(frozen=True)
class Program:
    compiled: jax.stages.Compiled
    fixed: tuple[Array, ...]  # flattened once: doing that to a model for every token would take milliseconds

    def __call__(self, *operands: Any) -> Any:
        return run_watched(self.compiled, self.fixed, *operands)

    @property
    def results(self) -> Any:
        """Their shapes, for which the next program can be compiled before this one has run."""
        return self.compiled.out_info


def _flat(tree: Any, describe: Callable[[Any], Any]) -> tuple[Any, tuple[Any, ...]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(describe, leaves))


@lru_cache(maxsize=384)  # many more would use up the memory maps that Linux gives a process
@numpy_rules()
def _compile(function: Any, fixed: Any, operands: Any, shardings: Any, donated: tuple[int, ...]) -> Any:
    def program(leaves: Sequence[Array], *operands: Any) -> Any:
        return function(jax.tree.unflatten(fixed[0], leaves), *operands)

    program.__name__ = getattr(function, "__name__", type(function).__name__).strip("_")  # for profiles
    jitted = jax.jit(program, out_shardings=jax.tree.unflatten(*shardings), donate_argnums=[1 + at for at in donated])
    return jitted.lower(fixed[1], *jax.tree.unflatten(*operands)).compile()


def compile_program(
    partition: Partition,
    function: Callable[..., Any],
    fixed: Any,
    *operands: Any,
    shardings: Any = None,
    donated: tuple[int, ...] = (),
) -> Program:
    """`function(fixed, *operands)`, for this `fixed` and any operands like these, of which it uses up the `donated`.

    `function` must equal itself from call to call. Its results are replicated, unless `shardings` says otherwise.
    """

    def shape(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=partition.sharding_of(array))

    structure, leaves = _flat(fixed, lambda leaf: leaf)
    wanted = _flat(partition.replicated if shardings is None else shardings, lambda leaf: leaf)
    return Program(
        _compile(function, (structure, tuple(map(shape, leaves))), _flat(operands, shape), wanted, donated), leaves
    )


def run_program(partition: Partition, function: Callable[..., Any], fixed: Any, *operands: Any, **options: Any) -> Any:
    """For work that dwarfs the millisecond of finding its program again."""
    return compile_program(partition, function, fixed, *operands, **options)(*operands)
