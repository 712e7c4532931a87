"""Keeping an edit's compiled programs true to its function.

JAX reads what a function closes over when it first traces it for a shape, and never again. So before a model runs,
each edit's function is traced anew, alone, which takes a millisecond or two. If that trace has changed, the function
gets a new `EditFunction`, for which JAX has no programs yet.
"""

from functools import lru_cache
from typing import Any

import jax

from moejax.digests import computation_digest, shapes_of

_SHAPES_KEPT = 3  # of prefill, of decoding and one more


class EditFunction:
    """A function without its arrays, for as long as all that it closes over stays the same. Equal only to itself."""

    def __init__(self, structure: Any) -> None:
        self.structure = structure  # of a pytree, whose leaves are the arrays
        self.traces: dict[Any, str] = {}  # by the shapes that it was given, the latest last
        self._successor: EditFunction | None = None

    def _trace(self, shapes: Any) -> str:
        def call(arrays: Any, operands: Any) -> Any:
            return jax.tree.unflatten(self.structure, arrays)(*operands)

        return computation_digest(call, *jax.tree.unflatten(*shapes))

    def note_call(self, arrays: Any, operands: Any) -> None:
        """Called as a program is traced."""
        leaves, structure = jax.tree.flatten(shapes_of((arrays, operands)))
        if (shapes := (structure, tuple(leaves))) not in self.traces:
            self.traces = dict([*self.traces.items(), (shapes, self._trace(shapes))][-_SHAPES_KEPT:])

    def _has_changed(self) -> bool:
        try:
            return any(self._trace(shapes) != before for shapes, before in self.traces.items())
        except Exception:  # it no longer takes those shapes. If it takes none, running it will say so
            return True

    def as_it_is_now(self) -> "EditFunction":
        latest = self
        while latest._successor:
            latest = latest._successor
        if latest._has_changed():
            latest._successor = EditFunction(self.structure)
        return latest._successor or latest


@lru_cache(maxsize=256)
def shared_function(structure: Any) -> EditFunction:
    """So that edits which differ only in their arrays share their programs."""
    return EditFunction(structure)
