"""How a model is to be trained."""

from dataclasses import dataclass

from moejax.errors import MoejaxError, require_integer, require_number, require_one_of
from moejax.plain import make_plain

MAX_RANK = 1024
LORA_TARGETS = ("attention", "experts", "dense")
TARGETS = (*LORA_TARGETS, "router", "norms", "vocabulary")


@dataclass(frozen=True, kw_only=True)
class Training:
    steps: int = 200
    lora_rank: int | None = 8  # 0 or None trains the weights themselves
    lora_alpha: float | None = None  # twice the rank if not given
    targets: tuple[str, ...] | None = None  # `LORA_TARGETS` for LoRA and otherwise all, if not given
    learning_rate: float = 1e-3
    warmup_steps: int = 0
    schedule: str = "constant"
    weight_decay: float = 0.0
    clip_norm: float = 1.0  # 0 is off
    batch_size: int | None = None  # sequences at once; one for each row of the mesh's `data` axis if not given
    accumulation: int = 1  # batches in a step
    sequence_length: int = 512  # into which texts are cut. A chat is never cut
    balance_loss: float = 0.0
    z_loss: float = 0.0
    shuffle: bool = True
    seed: int = 0
    checkpoint_every: int = 50

    def __post_init__(self) -> None:
        make_plain(self)
        for name, low in [("steps", 1), ("warmup_steps", 0), ("checkpoint_every", 1), ("seed", 0)]:
            require_integer(name, getattr(self, name), low, 2**31 - 1)
        require_integer("lora_rank", self.lora_rank or 0, 0, MAX_RANK)
        require_integer("batch_size", 1 if self.batch_size is None else self.batch_size, 1, 1 << 16)
        require_integer("accumulation", self.accumulation, 1, 1 << 12)
        require_integer("sequence_length", self.sequence_length, 1, 1 << 24)
        require_number("lora_alpha", 1 if self.lora_alpha is None else self.lora_alpha, 1e-6, 1e6)
        for name in ("learning_rate", "weight_decay", "clip_norm", "balance_loss", "z_loss"):
            require_number(name, getattr(self, name), 0, 1e6)
        require_one_of("the schedule", self.schedule, ("constant", "cosine"))
        if self.schedule == "cosine" and self.warmup_steps >= self.steps:
            raise MoejaxError(f"a cosine schedule needs more steps than its {self.warmup_steps} of warm-up")
        if self.targets is not None:
            object.__setattr__(self, "targets", (self.targets,) if isinstance(self.targets, str) else (*self.targets,))
        for target in self.trained:
            what = "with LoRA, the target" if self.lora_rank else "the target"
            require_one_of(what, target, (*LORA_TARGETS, "router") if self.lora_rank else TARGETS)

    @property
    def trained(self) -> tuple[str, ...]:
        return (LORA_TARGETS if self.lora_rank else TARGETS) if self.targets is None else self.targets
