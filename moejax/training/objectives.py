"""The losses that the loop can be given. Each is a constant of the head's program, so it is frozen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float32

from moejax.decoder import Decoder
from moejax.decoder.losses import in_runs, log_probabilities
from moejax.digests import computation_of
from moejax.errors import MoejaxError
from moejax.nn.block import Hidden
from moejax.training.batches import UNSCORED, Examples

PerToken = Float32[Array, "batch scored"]
Sums = dict[str, Array]


class Head(NamedTuple):
    """A model without its layers, and what those gave at the scored columns."""

    model: Decoder
    hidden: Hidden

    def log_probabilities(self, examples: Examples) -> PerToken:
        targets: Any = examples.targets
        return jnp.where(targets == UNSCORED, 0, log_probabilities(self.model, self.hidden, targets))


class Objective(Protocol):
    def __call__(self, own: Head, reference: Head | None, examples: Examples) -> Sums:
        """A batch's summed "loss". Any other measures are sums too, over as many things as their "count" says."""


def _by_group(values: PerToken, examples: Examples) -> Float32[Array, "batch groups"]:
    """Sums over scored tokens. There is a place for as many groups as there are columns."""
    scored = jnp.where(examples.targets == UNSCORED, 0, values)
    return jax.vmap(lambda row, groups: jax.ops.segment_sum(row, groups, len(row)))(scored, examples.groups)


@dataclass(frozen=True)
class CrossEntropy:
    def __call__(self, own: Head, reference: Head | None, examples: Examples) -> Sums:
        return {"loss": -own.log_probabilities(examples).sum()}


def divergence(logits: Array, targets: Array, teacher_logits: Array) -> Array:
    """KL(teacher || student)."""
    own, wanted = jax.nn.log_softmax(logits), jax.nn.log_softmax(teacher_logits)
    return (jnp.exp(wanted) * (wanted - own)).sum(axis=-1)


@dataclass(frozen=True)
class TokenLoss:
    """Any function of a token's logits, its target and perhaps a teacher's logits."""

    function: Callable[..., Array] = field(compare=False)
    digest: str  # of what it computes, so that no program outlives a change to what it closes over

    @classmethod
    def of(cls, function: Callable[..., Array], vocabulary_size: int, has_teacher: bool) -> "TokenLoss":
        logits = jax.ShapeDtypeStruct((2, 3, vocabulary_size), np.float32)
        operands = logits, jax.ShapeDtypeStruct((2, 3), np.int32), *[logits] * has_teacher
        form = f"loss(logits, targets{', teacher_logits' * has_teacher})"
        try:
            result = jax.eval_shape(lambda *operands: function(*operands), *operands)
        except TypeError as error:
            raise MoejaxError(f"the loss is called as {form}, which failed: {error}") from error
        if getattr(result, "shape", None) != (2, 3):
            raise MoejaxError(f"{form} must give a number for each token, in the shape of the targets")
        return cls(function, computation_of(function, *operands).digest)

    def __call__(self, own: Head, reference: Head | None, examples: Examples) -> Sums:
        heads = [own] if reference is None else [own, reference]

        def of_run(targets: Array, *hidden: Array) -> Array:
            logits, *taught = (head.model.logits(rows) for head, rows in zip(heads, hidden, strict=True))
            return self.function(logits, jnp.maximum(targets, 0), *taught).astype(jnp.float32)

        each = in_runs(own.model, of_run, examples.targets, *(head.hidden for head in heads))
        return {"loss": jnp.where(examples.targets == UNSCORED, 0, each).sum()}


@dataclass(frozen=True)
class Dpo:
    """Rafailov et al., 2023. A pair's margin is how much more the policy favours the chosen than the reference does."""

    beta: float

    def __call__(self, own: Head, reference: Head | None, examples: Examples) -> Sums:
        assert reference
        sign = examples.values["sign"]  # 1 in the chosen reply, and -1 in the rejected
        rewards = self.beta * (own.log_probabilities(examples) - reference.log_probabilities(examples))
        chosen, rejected = (_by_group(rewards * (sign == side), examples) for side in (1, -1))
        is_pair = _by_group(jnp.ones_like(rewards), examples) > 0
        return {
            "loss": -jax.nn.log_sigmoid(chosen - rejected).sum(where=is_pair),
            "accuracy": (chosen > rejected).sum(dtype=jnp.float32),
            "chosen_reward": chosen.sum(),
            "rejected_reward": rejected.sum(),
            "count": is_pair.sum(dtype=jnp.float32),
        }


@dataclass(frozen=True)
class Grpo:
    """PPO's clipped objective (Shao et al., 2024), against the very probabilities with which the tokens were drawn.

    Every token weighs the same, as in DAPO. With GSPO's ratio for a whole sequence, every sequence does.
    """

    beta: float
    epsilon: float
    epsilon_high: float
    by_sequence: bool

    def __call__(self, own: Head, reference: Head | None, examples: Examples) -> Sums:
        scored, advantages = examples.targets != UNSCORED, examples.values["advantage"]
        logprobs = own.log_probabilities(examples)
        log_ratios = jnp.where(scored, logprobs - examples.values["logprob"], 0)
        weights = scored.astype(jnp.float32)
        token_ratios = ratios = jnp.exp(log_ratios)

        def over_its_sequence(values: Array) -> Array:
            return jnp.take_along_axis(_by_group(values, examples), jnp.asarray(examples.groups), axis=1)

        if self.by_sequence:
            lengths = jnp.maximum(over_its_sequence(weights), 1)
            ratios, weights = jnp.exp(over_its_sequence(log_ratios) / lengths), weights / lengths

        gain, clipped_gain = ratios * advantages, jnp.clip(ratios, 1 - self.epsilon, 1 + self.epsilon_high) * advantages
        losses = -jnp.minimum(gain, clipped_gain)
        measures = {"ratio_gap": jnp.abs(token_ratios - 1), "clipped": clipped_gain < gain}
        if reference is not None:
            gaps = reference.log_probabilities(examples) - logprobs
            measures["kl"] = (jnp.expm1(gaps) - gaps) * token_ratios  # Schulman's estimate, with the sampler's odds
            losses += self.beta * measures["kl"]
        sums = {name: values.sum(where=scored, dtype=jnp.float32) for name, values in measures.items()}
        return sums | {"loss": (weights * losses).sum(), "count": scored.sum(dtype=jnp.float32)}
