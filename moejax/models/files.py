"""How a built-in family's files differ from its module tree, and from those of Qwen3-MoE."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from moejax.kernels import RouterConfig
from moejax.nn.config import ModelConfig
from moejax.settings import Settings

Fields = dict[str, Any]  # of a `ModelConfig`
Has = Callable[[int | None, str], bool]  # whether a checkpoint has a weight, by its layer and role


class Keys:
    """The keys that only this family has, in config.json or in GGUF. Any key that nothing reads is refused."""

    judged: tuple[str, ...] = ()  # keys that `read` checks itself, where other families allow only one value

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        """Returns config fields that add to or replace `fields`, which were read from the common keys."""
        return {}

    def write(self, config: ModelConfig) -> dict[str, Any]:
        """Returns keys that add to or replace the common ones. A value of None leaves a key out."""
        return {}

    def assumed(self, config: ModelConfig) -> Fields:
        """The values that transformers or llama.cpp would assume for some fields, whatever the file says."""
        return {}


def differing_fields(config: ModelConfig, assumed: Fields) -> list[str]:
    """The fields that differ from those assumed. `group_ranked_by` counts only if there are several groups."""
    router = replace(config.router, group_ranked_by=assumed.get("router", config.router).group_ranked_by)
    own = vars(config) | ({"router": router} if router.groups == 1 else {})
    return [name for name, value in assumed.items() if own[name] != value]


class UnnormalisedRouter(Keys):
    """The GGUF keys of a family whose routing weights llama.cpp never renormalises."""

    def read(self, settings: Settings, fields: Fields, has: Has) -> Fields:
        return {"router": replace(fields["router"], renormalise=settings.get("expert_weights_norm", bool, False))}

    def assumed(self, config: ModelConfig) -> Fields:
        return {"router": RouterConfig(renormalise=False)}


@dataclass(frozen=True, kw_only=True)
class Quirks:
    """Only the packages that read and write files look at these."""

    gguf_keys: Mapping[str, str] | None = None  # as `Family.config_keys`. None if it is not built in
    gguf_interleaves_rope: bool = False  # its GGUF files reorder each head's query and key rows
    always_renormalises: bool = False  # transformers ignores norm_topk_prob
    fuses_experts: bool = False  # as published, a layer's experts are two tensors
    mixture: str = "mlp"  # as published, the module with a layer's router and experts
    expert_count_key: str = "num_experts"
    multimodal: bool = False  # its positions have three axes, and its checkpoints more than a text decoder
    hybrid: bool = False  # it has recurrent layers and gates on attention, and transformers centres its norms at 0
    joins_projections: bool = False  # the delta rule's projections are stored joined, key head by key head
    alternates_heads: bool = False  # as held and in GGUF, the delta rule's value heads take the key heads in turn
    interleaves_gate_and_up: bool = False  # as published, they take turns in one transposed tensor, as do their biases

    needs: tuple[str, ...] = ()  # the optional parts of a `ModelConfig` that it must have
    allows: tuple[str, ...] = ()  # those that it may have
    in_json: Keys = field(default_factory=Keys)
    in_gguf: Keys = field(default_factory=Keys)
    published_paths: Mapping[str, str] = field(default_factory=dict)  # by role, where they are not the module tree's
    gguf_names: Mapping[str, str] = field(default_factory=dict)  # by role, where they are not those in `roles.py`
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by role, where they are not those in `roles.py`
    constants: tuple[str, ...] = ()  # the ends of the names of integer tensors, which `in_json` treats as keys
    stock_code: str = ""  # the module that its publisher's `auto_map` names, and that transformers has taken in
