"""GRPO's data: replies that the model samples as it trains, each judged beside the others to its prompt."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from moejax.decoder import Decoder
from moejax.digests import code_digest
from moejax.errors import MoejaxError
from moejax.inference.full_pass import recorded_experts
from moejax.inference.generation import Session
from moejax.inference.reply import Completion, Reply, Request
from moejax.inference.sampling import Sampling
from moejax.nn.points import Places, named_places
from moejax.parallel.job import from_first_process
from moejax.training.batches import Row, stretch_for
from moejax.training.data import Reading, Source, Step, chosen_for, layout_for
from moejax.training.examples import Example
from moejax.training.packing import best_fit, row_lengths
from moejax.training.parameters import gathered
from moejax.training.settings import GrpoTraining

Reward = Callable[[Any, Completion], float]
UNCUT = Sampling(temperature=1, top_k=0, top_p=1)  # or the tokens would not be drawn from the policy that is trained
_LEAST_SPREAD = 1e-4  # added to a group's standard deviation, as in TRL


class Prompt(NamedTuple):
    place: object  # to be shown in errors
    record: Any  # as it was given
    request: Request


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """A row is a group. Where all its rewards are equal, rounding must not tell them apart."""
    centred = np.where(np.ptp(rewards, axis=1, keepdims=True) > 0, rewards - rewards.mean(axis=1, keepdims=True), 0)
    return centred / (rewards.std(axis=1, ddof=1, keepdims=True) + _LEAST_SPREAD)


def _drawn(reply: Reply) -> tuple[list[int], list[float]]:
    """The sampled tokens and their log-probabilities, with the end token, since stopping is a decision too."""
    if reply.end_token is None or reply.end_logprob is None:
        return reply.token_ids, reply.logprobs
    return [*reply.token_ids, reply.end_token], [*reply.logprobs, reply.end_logprob]


class Rollouts(Source):
    """`session_of(model, context)` gives what samples from a model."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        reading: Reading,
        reward: Reward,
        session_of: Callable[[Decoder, int], Session],
        settings: GrpoTraining,
    ) -> None:
        self._prompts, self._reward, self._session_of, self._settings = prompts, reward, session_of, settings
        self._reading = reading
        # No slot of the cache is longer than it must be, so a prompt's is quickly copied to the rest of its group.
        self._longest = max(len(each.request.prompt) + each.request.max_tokens for each in prompts)
        in_a_row = settings.per_step * settings.group_size if settings.packing is True else 1
        usual = min(settings.sequence_length, reading.context)
        largest = max(self._longest - 1, min(usual, in_a_row * (self._longest - 1)))
        self.lengths = row_lengths(usual, largest, reading.context)

        prompt = sum(len(each.request.prompt) for each in prompts) // len(prompts)
        reply = settings.max_tokens // 2 + 1  # a guess, on which only the padding depends
        together = int(np.clip((self.lengths[0] - prompt) // reply, 1, settings.group_size))
        stretch = stretch_for(together * (prompt + reply), prompt + together * reply) if reading.may_share_tokens else 1
        self._layout = layout_for(reading, settings, self.lengths, stretch)

    def step_count(self) -> int:
        return self._settings.step_count(len(self._prompts))

    @property
    def identity(self) -> dict[str, Any]:
        return self._reading.identity | {"reward": code_digest(self._reward)}

    def _sample(self, model: Decoder, prompts: Sequence[Prompt], number: int, record: Places) -> list[Reply]:
        seeds = np.random.RandomState([self._settings.seed, number, 1]).randint(2**63, size=len(prompts), dtype="i8")
        requests = [
            replace(prompt.request, sampling=replace(UNCUT, seed=seed), record=record)
            for prompt, seed in zip(prompts, seeds.tolist(), strict=True)
        ]
        return self._session_of(gathered(model), self._longest).answer(requests, self._settings.slots, "Sampling")

    def _judge(self, model: Decoder, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> np.ndarray:
        rewards = np.zeros(len(replies))
        for index, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
            reward = self._reward(prompt.record, reply.completion())
            plain = reward.item() if getattr(reward, "shape", None) == () else reward  # type: ignore[attr-defined]
            if not isinstance(plain, Real) or not math.isfinite(plain):
                raise MoejaxError(f"{prompt.place}: the reward must be a finite number, not {reward!r:.60}")
            rewards[index] = plain
        if not model.runtime.partition.spans_processes:
            return rewards
        return np.frombuffer(from_first_process(rewards.tobytes()))  # a judge may answer each process differently

    def _measures(self, rewards: np.ndarray, replies: Sequence[Reply]) -> dict[str, float]:
        return {
            "reward": float(rewards.mean()),
            "reply_tokens": float(np.mean([len(reply.token_ids) for reply in replies])),
            "cut_off": float(np.mean([reply.finish_reason == "length" for reply in replies])),
        }

    def _example(self, reply: Reply, advantage: float) -> Example:
        prompt, (tokens, logprobs) = reply.request.prompt, _drawn(reply)
        ids = np.array(prompt + tokens, np.int32)
        values = {"logprob": np.pad(logprobs, (len(prompt), 0)), "advantage": np.full(len(ids), advantage)}
        routes = recorded_experts(reply)[:, : len(ids) - 1] if self._settings.replay else None
        return Example(ids, np.arange(len(ids)) >= len(prompt), values, routes)

    def _rows(self, by_prompt: Sequence[Sequence[Example]]) -> list[Row]:
        """A prompt's replies stay together as far as a row holds them, with those that begin alike side by side."""
        layout, pieces = self._layout, list[list[Example]]()
        for examples in by_prompt:
            for number, example in enumerate(sorted(examples, key=lambda example: example.ids.tolist())):
                if number and layout.stretch > 1 and layout.size_of([*pieces[-1], example]) <= self.lengths[0]:
                    pieces[-1].append(example)
                else:
                    pieces.append([example])
        rows = [[index] for index in range(len(pieces))]
        if self._settings.packing is True:
            rows = best_fit(list(map(layout.size_of, pieces)), self.lengths)
        return [[[example] for index in row for example in pieces[index]] for row in rows]

    def step(self, number: int, model: Decoder) -> Step:
        settings = self._settings
        chosen = chosen_for(number, len(self._prompts), settings)
        prompts = [self._prompts[index] for index in chosen for _ in range(settings.group_size)]
        replies = self._sample(
            model, prompts, number, named_places(model.config, "expert_ids") if settings.replay else ()
        )
        rewards = self._judge(model, prompts, replies).reshape(len(chosen), -1)
        advantages = advantages_of(rewards).ravel()

        # A reply without an advantage has no gradient, unless some other term gives it one.
        has_other_terms = settings.beta or settings.balance_loss or settings.z_loss
        kept = np.flatnonzero((advantages != 0) | bool(has_other_terms)).tolist() or [0]
        groups = (indices for _, indices in groupby(kept, lambda index: index // settings.group_size))
        examples = [[self._example(replies[index], advantages[index]) for index in group] for group in groups]
        batches = self._layout.batches(self._rows(examples))

        count = len(replies) if settings.ratio == "sequence" else sum(len(_drawn(reply)[0]) for reply in replies)
        tied = float(np.mean(np.ptp(rewards, axis=1) == 0))
        return Step(batches, count, self._measures(rewards, replies) | {"tied_groups": tied})

    def validation(self, model: Decoder) -> Step:
        """One reply to each prompt, from the same seeds every time."""
        replies = self._sample(model, self._prompts, 0, ())
        measures = self._measures(self._judge(model, self._prompts, replies), replies)
        return Step([], 0, {"loss": -measures["reward"]} | measures)
