"""The one cache of compiled programs.

A program is found by its function and by the structure and shapes of its operands. So layers with the same types share
one, and a deep model takes no longer to compile than a shallow one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
from jax import Array

from moejax.jax_settings import numpy_rules
from moejax.parallel import Partition
from moejax.parallel.job import run_watched
from moejax.program_cache import keeping_programs
from moejax.quant.packed import offloaded_in

_MOST_PROGRAMS = 384  # each takes a hundred memory maps on a CPU, and Linux gives a process 65,530


class _Signature(NamedTuple):
    """A pytree of arrays without their values."""

    structure: Any
    leaves: tuple[tuple[Any, ...], ...]  # shape, dtype and perhaps sharding

    def abstract_leaves(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape, dtype, sharding in self.leaves)


class _AheadOfTime(NamedTuple):
    operands: _Signature
    shardings: tuple[Any, tuple[Any, ...]]  # of the results, flattened
    donated: tuple[int, ...]


@dataclass(frozen=True)
class Program:
    compiled: jax.stages.Compiled
    run: Callable[..., Any]  # as a rule, `compiled` itself
    fixed: tuple[Array, ...]  # flattened once: doing that to a model for every token would take milliseconds

    def __call__(self, *operands: Any) -> Any:
        return run_watched(self.run, self.fixed, *operands)

    @property
    def results(self) -> Any:
        """The results' shapes, for which the next program can be compiled before this one has run."""
        return self.compiled.out_info


@lru_cache(maxsize=_MOST_PROGRAMS)
def _program(function: Any, fixed: _Signature, ahead: _AheadOfTime | None) -> Any:
    def program(structure: Any, leaves: Sequence[Array], *operands: Any) -> Any:
        return function(jax.tree.unflatten(structure, leaves), *operands)

    program.__name__ = getattr(function, "__name__", type(function).__name__).strip("_")  # for profiles
    if ahead is None:
        return jax.jit(program, static_argnums=0)
    leaves = fixed.abstract_leaves()
    operands = leaves, *jax.tree.unflatten(ahead.operands.structure, ahead.operands.abstract_leaves())
    of_leaves: Any = partial(program, fixed.structure)
    of_leaves.__name__ = program.__name__
    jitted = jax.jit(
        of_leaves,
        in_shardings=jax.tree.map(lambda like: like.sharding, operands),
        out_shardings=jax.tree.unflatten(*ahead.shardings),
        donate_argnums=[1 + index for index in ahead.donated],
    )
    compiled = jitted.lower(*operands).compile()
    # If a `Compiled` calls back to the host, JAX checks its operands in Python, which takes milliseconds for a model.
    return compiled, numpy_rules()(jitted) if offloaded_in(jax.tree.unflatten(fixed.structure, leaves)) else compiled


@numpy_rules()
@keeping_programs()
def call_program(function: Callable[..., Any], fixed: Any, *operands: Any) -> Any:
    """`jax.jit(function)(fixed, *operands)`, which also works under a user's own `jit` or `grad`."""
    leaves, structure = jax.tree.flatten(fixed)
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in (*leaves, *jax.tree.leaves(operands)))
    return _program(function, _Signature(structure, shapes), None)(structure, leaves, *operands)


@numpy_rules()
@keeping_programs()
def compile_program(
    partition: Partition,
    function: Callable[..., Any],
    fixed: Any,
    *operands: Any,
    shardings: Any = None,
    donated: tuple[int, ...] = (),
) -> Program:
    """`function(fixed, *operands)`, for this `fixed` and any operands like these, of which some may be `donated`.

    `function` must equal itself from call to call. Its results are replicated, unless `shardings` says otherwise.
    """

    def signature(leaves: Sequence[Any], structure: Any) -> _Signature:
        return _Signature(structure, tuple((leaf.shape, leaf.dtype, partition.sharding_of(leaf)) for leaf in leaves))

    leaves, structure = jax.tree.flatten(fixed)
    wanted, of_results = jax.tree.flatten(partition.replicated if shardings is None else shardings)
    ahead = _AheadOfTime(signature(*jax.tree.flatten(operands)), (of_results, tuple(wanted)), donated)
    compiled, run = _program(function, signature(leaves, structure), ahead)
    return Program(compiled, run, tuple(leaves))


def run_program(partition: Partition, function: Callable[..., Any], fixed: Any, *operands: Any, **options: Any) -> Any:
    """Compiles and runs at once. Looking the program up takes a millisecond, so use this only for larger work."""
    return compile_program(partition, function, fixed, *operands, **options)(*operands)
