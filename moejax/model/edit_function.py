"""Keeping an edit's compiled programs true to its function.

JAX reads what a function closes over when it first traces it for a shape, and never again. So before a model runs,
each edit's function is traced anew, alone, which takes a millisecond or two for each shape. If a trace has changed,
the function gets a new `EditFunction`, for which JAX has no programs yet.
"""

from functools import lru_cache
from typing import Any

import jax

from moejax.digests import Computation, computation_of, shapes_of

_MOST_SHAPES = 64  # past these it starts afresh, so that tracing them all stays quick


class EditFunction:
    """A function without its arrays, for as long as all that it closes over stays the same. Equal only to itself."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure  # of a pytree, whose leaves are the arrays
        self.traces: dict[Any, Computation] = {}  # by the shapes that it was given
        self._successor: EditFunction | None = None

    def _trace(self, shapes: Any) -> Computation:
        def call(arrays: Any, operands: Any) -> Any:
            return jax.tree.unflatten(self.structure, arrays)(*operands)

        return computation_of(call, *jax.tree.unflatten(*shapes))

    def note_call(self, arrays: Any, operands: Any) -> None:
        """Called as a program is traced."""
        leaves, structure = jax.tree.flatten(shapes_of((arrays, operands)))
        if (shapes := (structure, tuple(leaves))) not in self.traces:
            self.traces[shapes] = self._trace(shapes)

    def _has_changed(self) -> bool:
        try:
            return any(self._trace(shapes) != before for shapes, before in list(self.traces.items()))
        except Exception:  # it no longer takes those shapes. If it takes none, running it will say so
            return True

    def as_it_is_now(self) -> "EditFunction":
        latest = self
        while latest._successor:
            latest = latest._successor
        if len(latest.traces) > _MOST_SHAPES or latest._has_changed():
            latest._successor = EditFunction(self.structure)
        return latest._successor or latest


@lru_cache(maxsize=256)
def shared_function(structure: Any) -> EditFunction:
    """So that edits which differ only in their arrays share their programs."""
    return EditFunction(structure)
