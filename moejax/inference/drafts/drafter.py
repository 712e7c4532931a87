"""What every source of drafts has in common."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float64

from moejax.inference.drafts.compiling import budget_for
from moejax.inference.drafts.lengths import StepCosts, TrackRecord, best_lengths, expected_tokens, height_for
from moejax.inference.kv_cache import KVCache
from moejax.inference.runner import Runner
from moejax.inference.scheduler import Slot
from moejax.inference.step import Row, Step
from moejax.nn.history import LONGEST_DRAFT

_OUT_OF_REACH = 1e9  # times its cost. Not infinite, since a taller step may have been compiled


class Fed(NamedTuple):
    """A step that the model has taken. Its rows hold only the tokens that it keeps."""

    rows: Sequence[Row]
    slots: Sequence[Slot]  # by row
    step: Step


class Drafter:
    """Drafts for one engine. An `optional` drafter does so only where that should pay, and others whenever they can."""

    def __init__(self, runner: Runner, slot_count: int, optional: bool = False) -> None:
        self._costs, self._optional = StepCosts(runner.model), optional
        self._records = [TrackRecord() for _ in range(slot_count)]
        self._config, self._spares_compiling = runner.model.config, optional
        self.preparing_seconds = 0.0  # spent on compiling, which the times that replies report leave out

    # What a source defines.

    def _risks(self, slot: Slot, most: int) -> Float64[np.ndarray, " tokens"]:
        """For each token that it could draft, a first guess of the chance that it is wrong if those before are not."""
        raise NotImplementedError

    def _draft(self, slots: Sequence[Slot], lengths: Sequence[int]) -> list[list[int]]:
        raise NotImplementedError

    def _cost(self, lengths: Sequence[int]) -> float:
        """The cost of making drafts of these lengths, in the unit of `StepCosts`."""
        return 0

    def follow(self, fed: Fed) -> None:
        """Called after every step, once its tokens have been sampled."""

    def warm_up(self, cache: KVCache) -> None:
        """Compiles all that it may need beside the engine's cache, whose steps have been compiled."""
        self._spares_compiling = False

    # What the engine calls besides.

    def begin(self, slot: Slot, source: Slot) -> None:
        """A new reply has the slot, with some of the source's cache."""
        self._records[slot.index] = TrackRecord()

    def propose(self, slots: Sequence[Slot], cache: KVCache) -> list[list[int]]:
        """For each of the slots that are about to decode, the tokens that may follow its latest."""
        chances = []
        for slot in slots:
            assert slot.reply
            wanted = slot.reply.request.max_tokens - len(slot.reply.token_ids)
            most = min(LONGEST_DRAFT, wanted - 1)
            cache.reserve(slot.index, slot.fed, slot.fed + 1 + most)  # a draft is no reason to grow
            most = min(most, cache.room(slot.index) - slot.fed - 1)
            chances.append(self._records[slot.index].chances(self._risks(slot, most)))
        context = sum(slot.fed for slot in slots) / len(slots)

        def cost(lengths: Sequence[int]) -> float:
            return self._costs.with_drafts(lengths, context, cache) + self._cost(lengths)

        lengths = best_lengths(chances, cost, at_least=0 if self._optional else 1)
        if self._spares_compiling and any(lengths):
            lengths = self._affordable(lengths, chances, cost, cache)
        return self._draft(slots, lengths) if any(lengths) else []

    def _affordable(
        self, best: list[int], chances: list[list[float]], cost: Callable[[Sequence[int]], float], cache: KVCache
    ) -> list[int]:
        """The best lengths whose step has been compiled, or has earned its compilation."""
        budget, height = budget_for(self._config, cache.count, cache.capacity), height_for(best, cache)
        if not height or height in budget.heights:
            return best

        def cost_if_compiled(lengths: Sequence[int]) -> float:
            return cost(lengths) * (1 if height_for(lengths, cache) in (0, *budget.heights) else _OUT_OF_REACH)

        lengths = best_lengths(chances, cost_if_compiled, at_least=0)
        at_best = cost(best) * expected_tokens(chances, lengths) / expected_tokens(chances, best)
        budget.note_missed(height, cost(lengths) - at_best)
        return lengths

    def learn(self, slot: Slot, accepted: int, rejected: bool) -> None:
        self._records[slot.index].note(accepted, rejected)


MakeDrafter = Callable[[Runner, int], Drafter]  # from the model, and the number of slots
