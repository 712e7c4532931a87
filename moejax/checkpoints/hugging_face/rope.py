"""RoPE's settings in a config.json, which has had three places for them."""

from dataclasses import replace
from typing import Any

from moejax.checkpoints.settings import Settings
from moejax.checkpoints.unread_keys import judge_unread, require_fixed
from moejax.errors import require_integer, require_number
from moejax.models.family import Family
from moejax.nn.config import Yarn

# These may also stand beside the decoder's other keys.
_LOOSE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "rope_type")
_KINDS = {"default": "default", "mrope": "default", "yarn": "yarn"}


def _gathered(decoder: Settings) -> Settings:
    """As in transformers, `rope_scaling` overrules `rope_parameters`. Either may call its kind `type`."""
    values, place = {key: decoder.take(key) for key in _LOOSE}, ""
    for key in ("rope_parameters", "rope_scaling"):
        if not decoder.get(key, dict, {}):
            continue
        table, place = decoder.table(key), f"{key}."
        stated = {name: value for name, value in table.values.items() if value is not None}
        if kinds := [table.get(name, str) for name in ("rope_type", "type") if stated.pop(name, None)]:
            if len({_KINDS.get(kind, kind) for kind in kinds}) > 1:
                raise table.error("type", f"is {kinds[1]!r:.60}, but rope_type is {kinds[0]!r:.60}; keep one of them")
            stated["rope_type"] = kinds[0]
        values |= stated
    if original := decoder.take("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    return Settings(decoder.path, values, parents=place)


def _yarn(rope: Settings, max_positions: int) -> Yarn:
    require_fixed(rope, {"truncate": [True], "extrapolation_factor": [1], "apply_yarn_scaling": [True]})
    if all([rope.get("mscale", float, 0), rope.get("mscale_all_dim", float, 0)]):
        raise rope.error("mscale", "is not supported; give attention_factor instead")
    yarn = Yarn(
        rope.get("factor", float),
        rope.get("original_max_position_embeddings", int, max_positions),
        rope.get("beta_fast", float, Yarn.beta_fast),
        rope.get("beta_slow", float, Yarn.beta_slow),
        rope.get("attention_factor", float, None),
    )
    extra = rope.get("attn_factor", float, 1)  # vLLM's, which multiplies the usual amplitude
    return yarn if extra == 1 or yarn.attention_factor else replace(yarn, attention_factor=extra * yarn._amplitude)


def rope_fields(decoder: Settings, family: Family, head_size: int) -> dict[str, Any]:
    """Of a `ModelConfig`."""
    rope, max_positions = _gathered(decoder), decoder.get("max_position_embeddings", int)
    theta = rope.get("rope_theta", float, family.defaults.get("rope_theta", 1e4))
    found = {"rope_theta": theta, "max_positions": max_positions}
    if family._quirks.multimodal:
        require_fixed(rope, {"mrope_interleaved": [True], "interleaved": [True]})
        found["rope_sections"] = tuple(rope.get_list("mrope_section", int, family.defaults["mrope_section"]))
    if "partial_rotary_factor" in family.defaults:
        share = rope.get("partial_rotary_factor", float, family.defaults["partial_rotary_factor"])
        require_number("partial_rotary_factor", share, 0, 1)
        require_integer("head_dim", head_size, 1, 1 << 30)
        found["rotary_size"] = None if share == 1 else int(head_size * share)
    else:
        require_fixed(rope, {"partial_rotary_factor": [1]})
    if rope.look_up("rope_type", _KINDS, "default") == "yarn":
        found["yarn"] = yarn = _yarn(rope, max_positions)
        # Qwen's cards say to turn YaRN on without touching max_position_embeddings.
        found["max_positions"] = max(max_positions, int(yarn.factor * yarn.original_positions))
    else:
        require_fixed(rope, {"factor": [1]})
    # On text alone, M-RoPE is plain RoPE.
    judge_unread(rope, ["mrope_*", "original_max_position_embeddings", "finetuned"], strict=["*"])
    return found
