"""How a model is to be trained."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from moejax.errors import MoejaxError, require_integer, require_kind, require_number, require_one_of
from moejax.plain import make_plain

MAX_RANK = 1024
LORA_TARGETS = ("attention", "experts", "dense")
TARGETS = (*LORA_TARGETS, "router", "norms", "vocabulary")
SCHEDULES = ("constant", "cosine", "linear")
TRACKERS = ("tensorboard", "wandb")
JOINED = "joined"
USUAL_STEPS = 200  # unless steps or epochs are given
_MOST = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class Training:
    """The rate, its schedule and the packing are None until `with_defaults`: a resumed training keeps its own."""

    steps: int | None = None
    epochs: float | None = None  # with steps too, whichever ends first
    lora_rank: int | None = 8  # 0 or None trains the weights themselves
    lora_alpha: float | None = None  # twice the rank if not given
    targets: tuple[str, ...] | None = None  # `LORA_TARGETS` for LoRA and otherwise all, if not given
    learning_rate: float | None = None
    warmup_steps: int | None = None
    schedule: str | None = None
    weight_decay: float = 0.0
    clip_norm: float = 1.0  # 0 is off
    batch_size: int | None = None  # rows at once; one for each row of the mesh's `data` axis if not given
    accumulation: int = 1  # batches in a step
    sequence_length: int = 512  # of a row. Texts are cut to it, and other records never
    packing: bool | Literal["joined"] | None = None
    balance_loss: float = 0.0
    z_loss: float = 0.0
    balance_rate: float = 0.0  # by which a step moves each expert's selection bias
    shuffle: bool = True
    seed: int = 0
    checkpoint_every: int = 50
    keep_every: int | None = None  # checkpoints at multiples of this stay. Of the others, only the latest does
    validate_every: int | None = None  # a tenth of the steps if not given
    keep_best: bool = False
    tracker: str | None = None  # one of `TRACKERS`, and perhaps a colon and its folder or project
    profile: tuple[int, int] | None = None  # the first and the last step to trace

    def __post_init__(self) -> None:
        make_plain(self)
        for name, low, high in [
            ("steps", 1, _MOST),
            ("warmup_steps", 0, _MOST),
            ("validate_every", 1, _MOST),
            ("keep_every", 1, _MOST),
            ("lora_rank", 0, MAX_RANK),
            ("batch_size", 1, 1 << 16),
        ]:
            if (value := getattr(self, name)) is not None:
                require_integer(name, value, low, high)
        require_integer("checkpoint_every", self.checkpoint_every, 1, _MOST)
        require_integer("seed", self.seed, 0, _MOST)
        require_integer("accumulation", self.accumulation, 1, 1 << 12)
        require_integer("sequence_length", self.sequence_length, 1, 1 << 24)
        for name, least in [("epochs", 1e-6), ("lora_alpha", 1e-6), ("learning_rate", 0)]:
            if (value := getattr(self, name)) is not None:
                require_number(name, value, least, 1e6)
        for name in ("weight_decay", "clip_norm", "balance_loss", "z_loss", "balance_rate"):
            require_number(name, getattr(self, name), 0, 1e6)
        require_kind("keep_best", self.keep_best, bool, "True or False")
        if self.packing not in (None, JOINED):
            require_kind("packing", self.packing, bool, f"True, False or {JOINED!r}")
        if self.schedule is not None:
            require_one_of("the schedule", self.schedule, SCHEDULES)
        if self.tracker is not None:
            require_one_of("the tracker", str(self.tracker).partition(":")[0], TRACKERS)
        if self.keep_every and self.keep_every % self.checkpoint_every:
            raise MoejaxError(f"keep_every must be a multiple of checkpoint_every, which is {self.checkpoint_every:,}")
        if self.profile is not None:
            if not isinstance(self.profile, tuple | list) or len(self.profile) != 2:
                raise MoejaxError(f"profile is a first and a last step, such as (10, 12), not {self.profile!r:.60}")
            require_integer("the first step to profile", self.profile[0], 1, _MOST)
            require_integer("the last step to profile", self.profile[1], self.profile[0], _MOST)
            object.__setattr__(self, "profile", tuple(map(int, self.profile)))
        if self.targets is not None:
            require_kind("targets", self.targets, Iterable, "a name such as 'experts', or a list of names")
            object.__setattr__(self, "targets", (self.targets,) if isinstance(self.targets, str) else (*self.targets,))
        for target in self.trained:
            what = "with LoRA, the target" if self.lora_rank else "the target"
            require_one_of(what, target, (*LORA_TARGETS, "router") if self.lora_rank else TARGETS)

    def _defaults(self) -> dict[str, Any]:
        """docs/performance.md has the held-out losses by which they were chosen."""
        return {"learning_rate": 2e-4, "schedule": "linear", "packing": True}

    def with_defaults(self, others: Mapping[str, Any] | None = None) -> Self:
        """Any `others` take the place of the usual ones."""
        defaults = self._defaults() | dict(others or {})
        return replace(self, **{name: value for name, value in defaults.items() if getattr(self, name) is None})

    @property
    def trained(self) -> tuple[str, ...]:
        return (LORA_TARGETS if self.lora_rank else TARGETS) if self.targets is None else self.targets

    @property
    def rows_at_once(self) -> int:
        return self.batch_size or 1

    @property
    def per_step(self) -> int:
        """Rows, or for GRPO prompts."""
        return self.rows_at_once * self.accumulation

    @property
    def updates_per_step(self) -> int:
        return 1

    def most_taken(self, size: int) -> int:
        """How many rows or prompts all the epochs take, from data that has `size` of them."""
        return sys.maxsize if self.epochs is None else max(1, round(self.epochs * size))

    def step_count(self, size: int) -> int:
        if self.epochs is None:
            return self.steps or USUAL_STEPS
        return min(self.steps or _MOST, math.ceil(self.most_taken(size) / self.per_step))


@dataclass(frozen=True, kw_only=True)
class DpoTraining(Training):
    beta: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta", self.beta, 1e-6, 1e6)

    def _defaults(self) -> dict[str, Any]:
        return super()._defaults() | {"learning_rate": 5e-5}


@dataclass(frozen=True, kw_only=True)
class GrpoTraining(Training):
    accumulation: int = 4  # a step takes so many prompts, times the batch's size
    group_size: int = 8
    max_tokens: int = 256
    beta: float = 0.0  # of the KL from the reference
    epsilon: float = 0.2
    epsilon_high: float | None = None  # `epsilon` if not given
    ratio: str = "token"
    updates: int = 1  # from each step's samples
    replay: bool = False
    slots: int = 32  # replies that are sampled at a time

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("group_size", self.group_size, 2, 1024)
        require_integer("max_tokens", self.max_tokens, 1, 1 << 24)
        require_integer("updates", self.updates, 1, 1024)
        require_integer("slots", self.slots, 1, 1024)
        require_number("beta", self.beta, 0, 1e6)
        require_number("epsilon", self.epsilon, 0, 1)
        require_number("epsilon_high", 0 if self.epsilon_high is None else self.epsilon_high, 0, 1e6)
        require_one_of("the ratio", self.ratio, ("token", "sequence"))
        require_kind("replay", self.replay, bool, "True or False")

    def _defaults(self) -> dict[str, Any]:
        return super()._defaults() | {"learning_rate": 3e-5}

    @property
    def updates_per_step(self) -> int:
        return self.updates
