"""llama-quantize's presets: which type each matrix gets. Its special rules for Mixtral's 8 experts are left out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Traits(NamedTuple):
    """All that the rules ask about a model."""

    layers: int
    heads_per_key: int
    experts: int
    with_imatrix: bool
    downs: int = 1  # in a layer: two with a shared expert


_TREATED_AS = {"delta_channels": "value", "shared_gate": "gate", "shared_up": "up", "shared_down": "down"}
# No importance is measured for these, so they never get a type that needs it.
_TREATED_AS |= dict.fromkeys(("ngram_table", "final_streams_down", "final_streams_up"), "embedding")
When = Callable[[int, Traits], bool]
Rule = tuple[str, str] | tuple[str, str, When]  # roles, their type, and in which layers if not in all


def _first(count: int) -> When:
    return lambda layer, model: layer < count


def _early(layer: int, model: Traits) -> bool:
    return layer < model.layers // 8


def _middle(layer: int, model: Traits) -> bool:
    return model.layers // 8 <= layer < 7 * model.layers // 8


def _spread(layer: int, model: Traits) -> bool:
    return not _middle(layer, model) or (layer - model.layers // 8) % 3 == 2


def _shared(layer: int, model: Traits) -> bool:
    """Many query heads share each value head, so the value matrix is small and matters more."""
    return model.heads_per_key >= 4


def _early_if_imatrix(given: bool) -> When:
    return lambda layer, model: _early(layer, model) and model.with_imatrix == given


@dataclass(frozen=True)
class Mix:
    file_type: int  # GGUF's label for it
    base: str
    rules: tuple[Rule, ...] = ()  # the first that applies wins
    head: str = "Q6_K"
    experts: str | None = None  # in place of the rules, for the stacks

    def type_of(self, role: str, layer: int, model: Traits) -> str:
        for roles, type_name, *when in self.rules:
            if {role, _TREATED_AS.get(role)} & {*roles.split()} and all(applies(layer, model) for applies in when):  # type: ignore[operator]
                return type_name
        return self.head if role == "head" else self.base


def _tiny(file_type: int, base: str, better: str, *rules: Rule) -> Mix:
    value: Rule = "value", "Q4_K", lambda layer, model: _shared(layer, model) or model.experts >= 4
    # Here "early" counts tensors, and not layers.
    shared: Rule = "shared_down", base, lambda layer, model: not _early(2 * layer + 1, model)
    down: Rule = "down", better, lambda layer, model: _early(model.downs * layer, model)
    return Mix(file_type, base, (value, ("value embedding", better), shared, down, *rules), head="Q5_K")


def _medium(file_type: int, base: str) -> Mix:
    return Mix(file_type, base, (("value down", "Q6_K", _spread),))


def _table(file_type: int, base: str) -> Mix:
    return Mix(file_type, base, (("value", "Q5_K", _shared), ("down", "Q5_K", _early_if_imatrix(False))))


_SHARED_VALUE: Rule = ("value", "Q4_K", _shared)
MIXES = {
    "Q4_0": Mix(2, "Q4_0", (("down", "Q4_1", _early_if_imatrix(True)),)),
    "Q4_1": Mix(3, "Q4_1"),
    "Q5_0": Mix(8, "Q5_0", (("down", "Q5_1", _early_if_imatrix(True)),)),
    "Q5_1": Mix(9, "Q5_1"),
    "Q8_0": Mix(7, "Q8_0", head="Q8_0"),
    "Q2_K": Mix(10, "Q2_K", (_SHARED_VALUE, ("value down output", "Q3_K"))),
    "Q2_K_S": Mix(21, "Q2_K", (_SHARED_VALUE, ("down", "Q4_K", _early))),
    "Q3_K_S": Mix(11, "Q3_K"),
    "Q3_K_M": Mix(12, "Q3_K", (
        ("value", "Q5_K", _first(2)), ("down", "Q5_K", lambda layer, model: layer < model.layers // 16),
        ("value down output", "Q4_K"),
    )),
    "Q3_K_L": Mix(13, "Q3_K", (("value down output", "Q5_K"),)),
    "Q4_K_S": Mix(14, "Q4_K", (("value", "Q5_K", _first(4)), ("down", "Q5_K", _early))),
    "Q4_K_M": _medium(15, "Q4_K"),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q5_K_M": _medium(17, "Q5_K"),
    "Q6_K": Mix(18, "Q6_K"),
    "IQ1_S": _tiny(24, "IQ1_S", "Q2_K", ("output", "IQ2_XXS")),
    "IQ1_M": _tiny(31, "IQ1_M", "Q2_K", ("output", "IQ2_XXS")),
    "IQ2_XXS": _tiny(19, "IQ2_XXS", "Q2_K"),
    "IQ2_XS": _tiny(20, "IQ2_XS", "Q2_K"),
    "IQ2_S": _tiny(28, "IQ2_XS", "IQ3_S", ("output", "IQ3_S")),
    "IQ2_M": _tiny(29, "IQ2_S", "IQ3_S", ("output", "IQ3_S")),
    "IQ3_XXS": Mix(23, "IQ3_XXS", (_SHARED_VALUE, ("query key", "IQ2_S"), ("output embedding", "IQ3_S")), head="Q5_K"),
    "IQ3_XS": Mix(22, "IQ3_S", (_SHARED_VALUE, ("query key", "IQ3_XXS"), ("gate up", "IQ3_XXS", _middle))),
    "IQ3_S": Mix(26, "IQ3_S", (_SHARED_VALUE,)),
    "IQ3_M": Mix(27, "IQ3_S", (("value output", "Q4_K"), ("down", "Q4_K", _early))),
    "IQ4_NL": _table(25, "IQ4_NL"),
    "IQ4_XS": _table(30, "IQ4_XS"),
    "MXFP4_MOE": Mix(38, "Q8_0", head="Q8_0", experts="MXFP4"),
    **{name: Mix(file_type, name, head=name) for name, file_type in [("BF16", 32), ("F16", 1), ("F32", 0)]},
}  # fmt: skip
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}

# Without importance, these ruin a model. So does Q2_K in the preset Q2_K_S.
NEED_IMPORTANCE = frozenset({"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"})
# For rows that are no multiple of 256. The IQ types become IQ4_NL.
SHORTER_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
