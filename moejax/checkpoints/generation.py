"""How a checkpoint asks to be sampled, in each format's spelling.

What `generate` takes becomes `Checkpoint.sampling`. The rest travels in `Checkpoint.metadata`, so that no export
loses it, and generation can refuse what it would have to leave out.
"""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFValue, GGUFValueType

from moejax.settings import Settings, parse_json, printable

GENERATION_CONFIG = "generation_config.json"
OWN_GENERATION = "moejax.generation"  # as JSON, the part of a generation_config.json that GGUF has no keys for
GGUF_SAMPLING = "general.sampling."


class _Setting(NamedTuple):
    name: str  # in `generate`
    kind: type
    least: float
    most: float


_HONOURED = {  # by the keys of generation_config.json
    "temperature": _Setting("temperature", float, 0, 1e6),
    "top_k": _Setting("top_k", int, -1, 2**31 - 1),  # to vLLM and llama.cpp, -1 is off too
    "top_p": _Setting("top_p", float, 0, 1),
    "min_p": _Setting("min_p", float, 0, 1),
    "repetition_penalty": _Setting("repetition_penalty", float, 1e-6, 1e6),
    "presence_penalty": _Setting("presence_penalty", float, -1e6, 1e6),
    "frequency_penalty": _Setting("frequency_penalty", float, -1e6, 1e6),
    "max_new_tokens": _Setting("max_tokens", int, 1, 2**31 - 1),
    "min_new_tokens": _Setting("min_tokens", int, 0, 2**31 - 1),
}
_SPELLINGS = {"temp": "temperature", "penalty_repeat": "repetition_penalty", "max_tokens": "max_new_tokens"}
_GGUF_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    key: key
    for key in (
        "top_k", "top_p", "min_p", "sequence", "xtc_probability", "xtc_threshold", "penalty_last_n", "mirostat",
        "mirostat_tau", "mirostat_eta",
    )
}  # fmt: skip
_GGUF_TYPES = {int: GGUFValueType.INT32, float: GGUFValueType.FLOAT32, str: GGUFValueType.STRING}

# Older versions of transformers wrote all of these into config.json, whether or not anyone had chosen them.
_UNCHOSEN: dict[str, Any] = {
    "do_sample": False, "temperature": 1, "top_k": 50, "top_p": 1, "repetition_penalty": 1, "max_length": 20,
    "min_length": 0, "typical_p": 1, "num_beams": 1, "num_beam_groups": 1, "diversity_penalty": 0, "length_penalty": 1,
    "early_stopping": False, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "num_return_sequences": 1,
    "encoder_repetition_penalty": 1, "remove_invalid_values": False, "guidance_scale": 1, "penalty_last_n": -1,
}  # fmt: skip
# What moejax cannot apply. These only shape a random draw, so a greedy reply is the same without them.
_OF_DRAWING = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h", "mirostat", "xtc_probability", "sequence")
_OF_ANY_REPLY = (
    "num_beams", "penalty_alpha", "dola_layers", "guidance_scale", "constraints", "force_words_ids", "bad_words_ids",
    "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "forced_bos_token_id", "forced_eos_token_id",
    "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "encoder_repetition_penalty", "token_healing", "max_time",
    "exponential_decay_length_penalty", "watermarking_config", "penalty_last_n",
)  # fmt: skip
KEYS_IN_CONFIG = (*_HONOURED, *_UNCHOSEN, *_OF_ANY_REPLY, "stop_strings", "epsilon_cutoff", "eta_cutoff")
# These describe the file, and an export writes its own.
_OF_THE_FILE = ("bos_token_id", "eos_token_id", "transformers_version", "_from_model_config", "_commit_hash")
# These change speed or what is returned, or are for speech, beams or a sampler that another key must turn on.
_NO_EFFECT = (
    "do_sample", "pad_token_id", "use_cache", "cache_", "max_cache_len", "compile_", "disable_compile", "low_memory",
    "prefill_chunk_size", "continuous_batching", "output_", "return_", "assistant_", "num_assistant_", "use_mtp",
    "prompt_lookup_", "target_lookbehind", "talker_", "length_penalty", "early_stopping", "mirostat_", "xtc_threshold",
    "trust_remote_code", "attn_implementation", "chat_format", "renormalize_logits", "decoder_start_token_id",
    "max_matching_ngram_size", "is_assistant", "speculation_type",
)  # fmt: skip


class Generation(NamedTuple):
    sampling: dict[str, Any]
    metadata: dict[str, GGUFValue]


def _honoured(stated: Settings) -> dict[str, Any]:
    sampling: dict[str, Any] = {}
    for key in stated.values:
        if (setting := _HONOURED.get(_SPELLINGS.get(key, key))) is None:
            continue
        if (value := stated.get(key, float, None)) is None:
            continue
        if not setting.least <= value <= setting.most or value != setting.kind(value):
            kind = "a whole number" if setting.kind is int else "a number"
            raise stated.error(key, f"must be {kind} from {setting.least:,} to {setting.most:,}, not {value!r:.60}")
        sampling[setting.name] = max(int(value), 0) if setting.kind is int else float(value)
    if not stated.get("do_sample", bool, True):
        sampling["temperature"] = 0.0
    return sampling


def _ends(stated: Settings, max_positions: int) -> dict[str, Any]:
    """Reads the settings that end a reply. The two lengths include the prompt. Exports use the metadata's copies."""
    ends: dict[str, Any] = {}
    if stop := list(filter(None, stated.get_list("stop_strings", str, []))):
        ends["stop"] = stop
    for key in ("min_length", "max_length"):
        if 0 < (length := stated.get(key, float, 0)) < max_positions and length != _UNCHOSEN[key]:
            ends[key] = int(length)
    return ends


def _is_set(key: str, value: Any) -> bool:
    if key == "sequence":  # of llama.cpp's samplers. Its usual order and transformers' both count as no choice
        order = " ".join(re.findall("top_k|top_p|min_p|temp", str(value)))
        return bool(value) and order not in ("top_k top_p min_p temp", "temp top_k top_p min_p")
    zero_counts = key.endswith("token_id") or key == "penalty_last_n"
    return (bool(value) or zero_counts) and value != _UNCHOSEN.get(key)


def unsupported_settings(metadata: Mapping[str, GGUFValue], greedy: bool, penalised: bool) -> list[str]:
    """Lists the stated settings that would change a reply, but that moejax cannot apply.

    `penalised` says that the reply uses the checkpoint's own repetition penalty.
    """
    return [
        key
        for key, value in generation_config({}, metadata).items()
        if (key in _OF_ANY_REPLY or (key in _OF_DRAWING and not greedy))
        and _is_set(key, value)
        and (penalised or key != "penalty_last_n")
    ]


def read_generation(stated: Settings, max_positions: int) -> Generation:
    """Splits the keys of a generation_config.json into sampling defaults and metadata."""
    sampling = _honoured(stated)
    rest = {
        key: value
        for key, value in stated.values.items()
        if value is not None and key not in (*_HONOURED, *_SPELLINGS, *_OF_THE_FILE)
    }
    if "do_sample" in _as_published(sampling):
        rest.pop("do_sample", None)
    known = (*KEYS_IN_CONFIG, *_OF_DRAWING, *_NO_EFFECT)
    if unknown := [printable(key) for key, value in rest.items() if value and not key.startswith(known)]:
        message = f"{stated.path} has generation settings that moejax does not know: {', '.join(unknown[:8])}"
        warnings.warn(message, stacklevel=2)
    sampling |= _ends(stated, max_positions)
    return Generation(sampling, {OWN_GENERATION: GGUFValue(json.dumps(rest), GGUFValueType.STRING)} if rest else {})


def generation_in_config(configs: Sequence[Settings]) -> Settings:
    """Collects the settings from config.json, where older checkpoints keep them. The outermost config wins."""
    chosen = {
        key: value
        for config in reversed(configs)
        for key in KEYS_IN_CONFIG
        if (value := config.values.get(key)) is not None and value != _UNCHOSEN.get(key)
    }
    return Settings(configs[0].path, chosen)


def generation_in_gguf(settings: Settings) -> Settings:
    stated = dict(parse_json(settings.path, settings.get(OWN_GENERATION, str, "{}")).values)
    for key, value in settings.values.items():
        if key.startswith(GGUF_SAMPLING):
            # A float32 holds 0.6 as 0.60000002, and prints it as it was meant.
            stated[key.removeprefix(GGUF_SAMPLING)] = _shortest(value) if isinstance(value, float) else value
    return Settings(settings.path, stated, parents=GGUF_SAMPLING)


def _shortest(value: float) -> float:
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def _as_published(sampling: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {key: sampling[each.name] for key, each in _HONOURED.items() if each.name in sampling}
    if keys.get("temperature") == 0:  # which transformers refuses
        del keys["temperature"]
        keys["do_sample"] = False
    elif keys.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        keys["do_sample"] = True
    return keys


def generation_config(sampling: Mapping[str, Any], metadata: Mapping[str, GGUFValue]) -> dict[str, Any]:
    """Returns all the stated settings as generation_config.json has them, except for the end tokens."""
    rest = json.loads(metadata[OWN_GENERATION].value) if OWN_GENERATION in metadata else {}
    return {**rest, **_as_published(sampling)}


def generation_as_gguf(sampling: Mapping[str, Any], metadata: Mapping[str, GGUFValue]) -> dict[str, GGUFValue]:
    stated, keys = generation_config(sampling, metadata), {}
    if "do_sample" in _as_published(sampling) and not stated.pop("do_sample"):
        stated["temperature"] = 0.0
    for key, name in _GGUF_KEYS.items():
        value = stated.get(key)
        if type(value) in _GGUF_TYPES and (isinstance(value, str) or abs(stated[key]) < 2**31):
            keys[GGUF_SAMPLING + name] = GGUFValue(stated.pop(key), _GGUF_TYPES[type(value)])
    return keys | ({OWN_GENERATION: GGUFValue(json.dumps(stated), GGUFValueType.STRING)} if stated else {})
