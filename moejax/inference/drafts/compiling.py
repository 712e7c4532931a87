"""When a draft that nobody asked for is worth a compilation: once doing without has lost as much time as that takes."""

from dataclasses import dataclass, field
from functools import lru_cache

from moejax.nn.config import ModelConfig

_COMPILING = 32e9  # in the bytes of `StepCosts`: about 0.8 seconds, for each height of a step


@dataclass
class CompileBudget:
    heights: set[int] = field(default_factory=set)  # of the steps that may be taken
    missed: float = 0

    def note_missed(self, height: int, saving: float) -> None:
        self.missed += saving
        if self.missed >= _COMPILING:
            self.heights.add(height)
            self.missed = 0


@lru_cache(maxsize=256)
def budget_for(config: ModelConfig, slots: int, capacity: int) -> CompileBudget:
    """The budget is shared between calls, as the compiled programs are."""
    return CompileBudget()
