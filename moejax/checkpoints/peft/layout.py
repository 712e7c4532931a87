"""Where PEFT keeps the two factors of an update, and in which shapes."""

from collections.abc import Container
from typing import Any, NamedTuple

from moejax.quant import LowRank

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every tensor


class Target(NamedTuple):
    """A weight of transformers' model that has an update."""

    weight: str
    shape: tuple[int, ...]
    is_parameter: bool  # PEFT adapts the array itself, and not the module that holds it
    is_table: bool = False  # an embedding, adapted as a module
    is_inner: bool = False  # another parameter of the module is adapted too, and its wrapper holds this one's

    @property
    def module(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def name(self) -> str:
        """As the settings know it."""
        return self.weight if self.is_parameter else self.module

    @property
    def tensors(self) -> list[str]:
        factor = "lora_embedding_{}" if self.is_table else "lora_{}.weight"
        holder = f"{self.module}.base_layer" if self.is_inner else self.module
        return [f"{PREFIX}{holder}.{factor.format(letter)}" for letter in "AB"]

    def is_in(self, tensors: Container[str]) -> bool:
        return any(name in tensors for name in self.tensors)

    def shapes(self, rank: int) -> list[tuple[int, int]]:
        count, rows, columns = (1, *self.shape)[-3:]
        return [(rank, rows), (columns, rank)] if self.is_table else [(count * rank, columns), (rows, count * rank)]

    def stored(self, update: LowRank) -> list[Any]:
        """A's rows go expert by expert, but B's columns go rank by rank."""
        if self.is_table:
            return [update.b.T, update.a.T]
        b = update.b.transpose(1, 2, 0) if len(self.shape) == 3 else update.b
        return [factor.reshape(shape) for factor, shape in zip((update.a, b), self.shapes(update.rank), strict=True)]

    def update(self, first: Any, second: Any, scale: float) -> LowRank:
        """Undoes `stored`."""
        if self.is_table:
            return LowRank(second.T, first.T, scale)
        if len(self.shape) == 2:
            return LowRank(first, second, scale)
        count, rows, columns = self.shape
        return LowRank(first.reshape(count, -1, columns), second.reshape(rows, -1, count).transpose(2, 0, 1), scale)


def fused_targets(weights: tuple[str, str], down_shape: tuple[int, ...], chosen: Container[str]) -> list[Target]:
    """Of a layer's gate-up and down stacks, those that are chosen."""
    (inward, outward), (count, hidden, width) = weights, down_shape
    both = (
        Target(inward, (count, 2 * width, hidden), is_parameter=True, is_inner=outward in chosen),
        Target(outward, down_shape, is_parameter=True),
    )
    return [target for target in both if target.weight in chosen]
