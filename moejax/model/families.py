"""The table of architectures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """All that differs between the architectures. No layer asks which one it is in."""

    gguf_name: str
    hugging_face_names: tuple[str, ...]
    has_experts: bool
    qk_norm: bool
    gguf_interleaves_rope: bool = False  # its GGUF files reorder each head's query and key rows
    has_multipliers: bool = False
    dense_key_is_expert_width: bool = False
    always_renormalises: bool = False
    fuses_experts: bool = False  # as published, a layer's experts are two tensors
    multimodal: bool = False  # its positions have three axes, and its checkpoints more than a text decoder
    hybrid: bool = False  # it has recurrent layers and gates on attention, and transformers centres its norms at 0
    joins_projections: bool = False  # the delta rule's, key head by key head
    alternates_heads: bool = False  # as held and in GGUF, the delta rule's value heads take the key heads in turn


_QWEN35 = {"qk_norm": True, "fuses_experts": True, "multimodal": True, "hybrid": True, "alternates_heads": True}

FAMILIES = (
    Family("qwen3moe", ("qwen3_moe",), has_experts=True, qk_norm=True),
    Family("qwen3", ("qwen3",), has_experts=False, qk_norm=True),
    Family(
        "qwen3vlmoe",
        ("qwen3_vl_moe",),
        has_experts=True,
        qk_norm=True,
        always_renormalises=True,
        multimodal=True,
        fuses_experts=True,
    ),
    Family("qwen3vlmoe", ("qwen3_omni_moe", "qwen3_omni_moe_thinker"), has_experts=True, qk_norm=True, multimodal=True),
    Family(
        "granitemoe",
        ("granitemoe",),
        has_experts=True,
        qk_norm=False,
        gguf_interleaves_rope=True,
        has_multipliers=True,
        fuses_experts=True,
        dense_key_is_expert_width=True,
        always_renormalises=True,
    ),
    Family("qwen3next", ("qwen3_next",), has_experts=True, qk_norm=True, hybrid=True, joins_projections=True),
    Family("qwen35moe", ("qwen3_5_moe_text", "qwen3_5_moe"), has_experts=True, always_renormalises=True, **_QWEN35),
    Family("qwen35", ("qwen3_5_text", "qwen3_5"), has_experts=False, **_QWEN35),
)


def family_for(own: Family, has_experts: bool) -> Family:
    """Of a model that has gained or lost its experts: the first with the same mixers, if there is one."""
    alike = (
        each for each in (own, *FAMILIES) if (each.hybrid, each.alternates_heads) == (own.hybrid, own.alternates_heads)
    )
    return next((family for family in alike if family.has_experts == has_experts), own)
