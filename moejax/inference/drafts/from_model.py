"""Drafts from the likeliest tokens of another model, or of the checkpoint's draft head."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float32, Float64

from moejax.decoder import Decoder
from moejax.decoder.programs import call_program
from moejax.inference.drafts.drafter import Drafter, Fed
from moejax.inference.drafts.lengths import StepCosts
from moejax.inference.kv_cache import ROW_TOKENS, KVCache
from moejax.inference.runner import Runner
from moejax.inference.scheduler import Slot
from moejax.inference.step import Row, Step, depths_of
from moejax.media.layout import MediaFeatures

_USUAL_RISK = 0.3
Hidden = Float32[np.ndarray, "tokens hidden"]


class Piece(NamedTuple):
    """Tokens for the drafter's own cache."""

    slot: int
    start: int
    ids: Sequence[int]
    hidden: Hidden | None = None  # for a head: the normed output at the place before each token


class Guess(NamedTuple):
    token: int
    place: int  # in the drafter's cache, were it to be fed
    hidden: Hidden | None


def _likeliest(_: None, logits: Array) -> Array:
    return logits.argmax(axis=-1)


class ModelDrafter(Drafter):
    """Its own cache follows the text a step behind, and forgets each draft at once. It sees no image or sound."""

    def __init__(self, own: Runner, runner: Runner, slot_count: int) -> None:
        super().__init__(runner, slot_count)
        self._own, self._own_costs, self._cache = own, StepCosts(own.model), KVCache(own, slot_count, 1)
        self._texts = [np.zeros(0, np.int32)] * slot_count  # that the cache holds
        self._guesses: dict[int, Guess] = {}  # by slot, of what follows that

    def begin(self, slot: Slot, source: Slot) -> None:
        super().begin(slot, source)
        self._texts[slot.index] = self._texts[source.index]
        self._cache.share(source.index, slot.index, len(self._texts[slot.index]))

    def _make_room(self, slot: int, start: int, stop: int) -> bool:
        return stop <= self._own.limit and self._cache.make_room(slot, start, stop)

    def warm_up(self, cache: KVCache) -> None:
        self._cache = KVCache(self._own, cache.count, cache.capacity)
        for tokens, heights in self._cache.heights.items():
            for height in heights:
                self._guess([self._row(self._idle_piece())] * height, tokens)
        self._cache.warm_up()

    def _idle_piece(self) -> Piece:
        return Piece(0, 0, [])

    def _risks(self, slot: Slot, most: int) -> Float64[np.ndarray, " tokens"]:
        guess = self._guesses.get(slot.index)
        if not guess:
            return np.zeros(0)
        most = min(most, self._own.limit - guess.place + 1)
        has_room = self._make_room(slot.index, guess.place, guess.place + most - 1)
        return np.full(most if has_room else min(most, 1), _USUAL_RISK)

    def _cost(self, lengths: Sequence[int]) -> float:
        """Following the text has given each draft's first token."""
        counts = (sum(length > place for length in lengths) for place in range(1, max(lengths)))
        return self._own_costs.of() + sum(self._own_costs.of(count, count, count) for count in counts)

    def follow(self, fed: Fed) -> None:
        # One that is far behind catches up over several steps, so that other requests are not held up.
        whole, most = self._pieces(fed), 2 * self._own.largest_chunk
        pieces = [piece._replace(ids=piece.ids[:most]) for piece in whole]
        behind = {piece.slot for piece in whole if len(piece.ids) > most}
        for slot in fed.slots:
            self._guesses.pop(slot.index, None)
        # Past its own context, or its memory, it drafts no more.
        pieces = [piece for piece in pieces if self._make_room(piece.slot, piece.start, piece.start + len(piece.ids))]
        self._guesses |= {slot: guess for slot, guess in self._feed(pieces).items() if slot not in behind}
        for piece in pieces:
            self._texts[piece.slot] = np.append(self._texts[piece.slot][: piece.start], piece.ids)

    def _pieces(self, fed: Fed) -> list[Piece]:
        """What each reply has that the cache lacks, up to the token after the model's own last."""
        pieces = []
        for slot in dict.fromkeys(slot for slot in fed.slots if slot.busy):
            text, known = slot.text[: slot.fed + 1], self._texts[slot.index]
            most = min(len(known), len(text) - 1)
            start = int(np.append(text[:most] != known[:most], True).argmax())
            if start < len(known) and self._cache.irreversible_bytes:
                start = 0
            pieces.append(Piece(slot.index, start, text[start:].tolist()))
        return pieces

    def _draft(self, slots: Sequence[Slot], lengths: Sequence[int]) -> list[list[int]]:
        wanted = {slot.index: length for slot, length in zip(slots, lengths, strict=True) if length}
        guesses, drafts = {slot: self._guesses[slot] for slot in wanted}, defaultdict[int, list[int]](list)
        irreversible = [slot for slot in wanted if wanted[slot] > 1 and self._cache.irreversible_bytes]
        snapshots = {slot: self._cache.snapshot(slot) for slot in irreversible}
        while guesses:
            pieces = []
            for slot, guess in guesses.items():
                drafts[slot].append(guess.token)
                if len(drafts[slot]) < wanted[slot]:
                    pieces.append(Piece(slot, guess.place, [guess.token], guess.hidden))
            guesses = self._feed(pieces)
        for slot, snapshot in snapshots.items():
            self._cache.restore(slot, snapshot)
        return [drafts[slot.index] for slot in slots]

    def _feed(self, pieces: Sequence[Piece]) -> dict[int, Guess]:
        """Feeds the pieces, and returns the guess of the next token for each slot."""
        longest = max((len(piece.ids) for piece in pieces), default=0)
        tokens = 1 if longest <= 1 else self._cache.draft_tokens if longest <= ROW_TOKENS else ROW_TOKENS
        rows = [
            self._row(
                Piece(slot, start + at, ids[at : at + tokens], None if hidden is None else hidden[at : at + tokens])
            )
            for slot, start, ids, hidden in pieces
            for at in range(0, len(ids), tokens)
        ]
        guesses = dict[int, Guess]()
        for own in self._cache.in_steps(rows, tokens):
            guesses |= self._guess(own, tokens)
        return guesses

    def _guess(self, rows: Sequence[Row], tokens: int) -> dict[int, Guess]:
        start = time.perf_counter()
        self._cache.program(self._cache.height(len(rows), tokens), tokens, depths=depths_of(rows))
        self.preparing_seconds += time.perf_counter() - start
        step = self._cache.advance(rows, tokens)
        likeliest, hidden = np.asarray(call_program(_likeliest, None, step.logits)), self._output(step)
        guesses = {}
        for index, row in enumerate(rows):
            count = len(row.ids)
            own = None if hidden is None else hidden[index, count - 1 : count]
            guesses[row.slot] = Guess(int(likeliest[index]), row.start + count, own)
        return guesses

    def _row(self, piece: Piece) -> Row:
        return Row(piece.slot, piece.start, piece.ids)

    def _output(self, step: Step) -> Any:
        """The hidden states that a guess needs in order to be fed, if any."""
        return None


def _normed(model: Any, hidden: Array) -> Array:
    return model.norm(hidden)


def _after_the_norm(model: Decoder, hidden: Array) -> Float32[np.ndarray, "rows tokens hidden"]:
    return np.asarray(call_program(_normed, model.without_layers(), hidden))


class HeadDrafter(ModelDrafter):
    """Place t of its cache has the model's output at t, and the token at t + 1. A guess brings the head's own output.

    So the last place of a prefix that is used again has the token that followed it before, which only weakens drafts.
    """

    def __init__(self, own: Runner, runner: Runner, slot_count: int) -> None:
        super().__init__(own, runner, slot_count)
        self._model = runner.placed

    def warm_up(self, cache: KVCache) -> None:
        super().warm_up(cache)
        for tokens, heights in cache.heights.items():
            for height in heights:
                hidden = np.zeros((height, tokens, self._model.config.hidden_size), np.float32)
                _after_the_norm(self._model, self._model.runtime.partition.replicate(hidden))

    def _idle_piece(self) -> Piece:
        return Piece(0, 0, [], np.zeros((0, self._model.config.hidden_size), np.float32))

    def _pieces(self, fed: Fed) -> list[Piece]:
        hidden, pieces = _after_the_norm(self._model, fed.step.hidden), dict[int, Piece]()
        for own, row, slot in zip(hidden, fed.rows, fed.slots, strict=False):
            if ids := slot.text[row.start + 1 : row.start + 1 + len(row.ids)].tolist():
                before: Any = pieces.get(row.slot, Piece(row.slot, row.start, [], own[:0]))
                joined = np.concatenate([before.hidden, own[: len(ids)]])
                pieces[row.slot] = before._replace(ids=[*before.ids, *ids], hidden=joined)
        return list(pieces.values())

    def _row(self, piece: Piece) -> Row:
        """The outputs go in as an image's features would."""
        assert piece.hidden is not None
        unused = np.zeros((3, 1, len(piece.ids)), np.int32)
        arrays = unused[0], piece.hidden[None, None], unused
        return Row(piece.slot, piece.start, piece.ids, media=MediaFeatures._make(arrays))

    def _output(self, step: Step) -> Any:
        return _after_the_norm(self._own.placed, step.hidden)
