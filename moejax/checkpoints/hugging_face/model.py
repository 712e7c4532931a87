"""A model from a Hugging Face folder, as transformers 4 or 5 or MLX writes it."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.draft.files import IN_THE_HEAD, draft_in_folder
from moejax.checkpoints.generation import GENERATION_CONFIG, Generation, generation_in_config, read_generation
from moejax.checkpoints.hugging_face.encoders import NOT_TEXT, encoders_in_folder
from moejax.checkpoints.hugging_face.keys import judge_the_rest, require_supported, rope_fields
from moejax.checkpoints.hugging_face.safetensors_file import read_safetensors
from moejax.checkpoints.hugging_face.vocabulary import tokenizer_loader
from moejax.checkpoints.hugging_face.weights import WeightFinder
from moejax.checkpoints.schemes import choose_scheme
from moejax.checkpoints.tensors.stored import RawTensor, TensorPool
from moejax.errors import require_integer
from moejax.kernels import RouterConfig
from moejax.models.family import FAMILIES, Family
from moejax.models.files import Has
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import MAX_LAYERS, DeltaNet
from moejax.settings import Settings, read_json

FULL_ATTENTION, LINEAR_ATTENTION = "full_attention", "linear_attention"
DELTA_KEYS = {
    "key_head_count": "linear_num_key_heads",
    "value_head_count": "linear_num_value_heads",
    "key_size": "linear_key_head_dim",
    "value_size": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}
_MOST_CONSTANTS = 1024
_IN_A_LAYER = re.compile(r"(?:.*\.)?(layers\.(\d{1,9})\..*)")


def _router(settings: Settings, family: Family, has: Has) -> RouterConfig:
    """Reads the router's settings, from the keys that DeepSeek's configs use."""
    scorings = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
    methods, usual = ["noaux_tc", "group_limited_greedy", "greedy"], family.defaults.get
    method = settings.choice("topk_method", methods, usual("topk_method", "noaux_tc"))
    groups = [settings.get(key, int, usual(key, 1)) for key in ("n_group", "topk_group")]
    return RouterConfig(
        scoring=settings.look_up("scoring_func", scorings, usual("scoring_func", "softmax")),
        renormalise=family._quirks.always_renormalises
        or settings.get("norm_topk_prob", bool, usual("norm_topk_prob", False)),
        biased=any(has(layer, "router_bias") for layer in range(MAX_LAYERS)),
        scale=settings.get("routed_scaling_factor", float, usual("routed_scaling_factor", 1.0)),
        groups=1 if method == "greedy" else groups[0],
        groups_per_token=1 if method == "greedy" else groups[1],
        group_ranked_by=1 if method == "group_limited_greedy" else 2,
    )


def _experts(settings: Settings, family: Family, has: Has) -> dict[str, Any]:
    listed, step = settings.get_list("mlp_only_layers", int, []), settings.get("decoder_sparse_step", int, 1)
    if step < 1:
        raise settings.error("decoder_sparse_step", f"must be at least 1, not {step}")
    layers = range(min(settings.get("num_hidden_layers", int), MAX_LAYERS))
    keys = "num_experts", family._quirks.expert_count_key, "num_local_experts"
    return {
        "expert_count": settings.get(next((key for key in keys if key in settings.values), keys[-1]), int),
        "experts_per_token": settings.get("num_experts_per_tok", int),
        "router": _router(settings, family, has),
        "dense_layers": tuple(layer for layer in layers if layer in listed or (layer + 1) % step),
    }


def _delta(settings: Settings, family: Family) -> DeltaNet:
    count, interval = settings.get("num_hidden_layers", int), settings.get("full_attention_interval", int, 4)
    require_integer("full_attention_interval", interval, 1, 1 << 30)
    usual = [LINEAR_ATTENTION if (layer + 1) % interval else FULL_ATTENTION for layer in range(min(count, MAX_LAYERS))]
    kinds = settings.get_list("layer_types", str, usual)
    if "indexer" in family._quirks.needs:  # transformers renames them when it saves
        kinds = [FULL_ATTENTION if kind in ("indexed_attention", "qwen_sparse_attention") else kind for kind in kinds]
    if len(kinds) != len(usual) or set(kinds) - {FULL_ATTENTION, LINEAR_ATTENTION}:
        raise settings.error("layer_types", f"needs {FULL_ATTENTION} or {LINEAR_ATTENTION} for each of {count} layers")
    return DeltaNet(
        layers=tuple(layer for layer, kind in enumerate(kinds) if kind == LINEAR_ATTENTION),
        **{field: settings.get(key, int) for field, key in DELTA_KEYS.items()},
    )


def _family_fields(settings: Settings, family: Family) -> dict[str, Any]:
    found = {}
    for name, key in family.config_keys.items():
        kind = int if isinstance(getattr(ModelConfig, name, 0), int) else float
        default = [family.defaults[key]] if key in family.defaults else []
        found[name] = settings.get(key, kind, *default)
    return found


def _config(settings: Settings, family: Family, has: Has, tied: bool) -> ModelConfig:
    hidden, heads = settings.get("hidden_size", int), settings.get("num_attention_heads", int)
    head_size = settings.get("head_dim", int, family.defaults.get("head_dim", hidden // max(1, heads)))
    fields = dict(
        family=family.name,
        vocabulary_size=settings.get("vocab_size", int),
        hidden_size=hidden,
        layer_count=settings.get("num_hidden_layers", int),
        head_count=heads,
        key_head_count=settings.get("num_key_value_heads", int, heads),
        head_size=head_size,
        dense_width=settings.get("intermediate_size", int, 0),
        qk_norm=family.qk_norm,
        tied_embeddings=tied,
        norm_epsilon=settings.get("rms_norm_eps", float, family.defaults.get("rms_norm_eps", 1e-6)),
        delta=_delta(settings, family) if family._quirks.hybrid else None,
        **rope_fields(settings, family, head_size),
        **(_experts(settings, family, has) if family._has_experts else {}),
    )
    fields |= _family_fields(settings, family)
    return ModelConfig(**fields | family._quirks.in_json.read(settings, fields, has))


def read_configs(folder: Path) -> tuple[list[Settings], Family]:
    """Returns the nested configs, from the whole model's to the text decoder's, and the model's family."""
    configs = [read_json(folder / "config.json")]
    for key in ("thinker_config", "text_config"):
        if configs[-1].get(key, dict, {}):
            configs.append(configs[-1].table(key))
    families = {name: family for family in FAMILIES for name in family.model_types}
    require_supported(configs, family := configs[0].look_up("model_type", families))
    return configs, family


def _judged_config(configs: Sequence[Settings], family: Family, has: Has) -> ModelConfig:
    """Call this after `choose_scheme`, which reads keys of its own."""
    # transformers 5 writes a wrong value into Qwen3-VL's inner config.
    ties = (tied for level in configs if (tied := level.get("tie_word_embeddings", bool, None)) is not None)
    with configs[-1].blamed():
        config = _config(configs[-1], family, has, tied=not has(None, "head") and next(ties, True))
    judge_the_rest(configs, family, config)
    return config


def _generation(folder: Path, configs: Sequence[Settings], config: ModelConfig) -> tuple[Generation, frozenset[int]]:
    """Returns the generation settings and the ids of the end tokens."""
    own = read_json(folder / GENERATION_CONFIG, optional=True)
    end_ids = frozenset(id_ for source in (*configs, own) for id_ in source.get_list("eos_token_id", int, []))
    return read_generation(own if own.values else generation_in_config(configs), config.max_positions), end_ids


def check_settings(folder: Path) -> None:
    """Refuses all that can be judged without the weights. Warnings are left for when it is opened."""
    configs, family = read_configs(folder)
    with warnings.catch_warnings(action="ignore"):
        choose_scheme(TensorPool(folder, []), *configs)
        _generation(folder, configs, _judged_config(configs, family, has=lambda layer, role: False))


# Parts that no file of ours can hold, each with the keyword by which `save` leaves it out.
_UNWRITABLE = {"talker": "speech", "code2wav": "speech", "the draft head": "draft"}


def _by_part(folder: Path, decoder: Settings, family: Family) -> dict[str, list[RawTensor]]:
    """The text decoder's tensors, and those of each other part that the checkpoint has."""
    parts: dict[str, list[RawTensor]] = {"text": [], "draft": []}
    count = decoder.get("num_hidden_layers", int)
    appended = range(count, count + decoder.get("num_nextn_predict_layers", int, 0))  # DeepSeek's draft head
    for tensor in read_safetensors(folder):
        for old, new in family.renames.items():
            tensor = replace(tensor, name=tensor.name.replace(old, new))
        if family._quirks.multimodal and (match := NOT_TEXT.match(tensor.name)):
            parts.setdefault(match[1], []).append(tensor)
        elif (
            not IN_THE_HEAD.match(tensor.name)
            and (match := _IN_A_LAYER.match(tensor.name))
            and int(match[2]) in appended
        ):
            parts.setdefault("the draft head", []).append(tensor)
        else:
            parts["draft" if IN_THE_HEAD.match(tensor.name) else "text"].append(tensor)
    return parts


def _constants(pool: TensorPool, family: Family) -> dict[str, list[int]]:
    """Integer tensors that are settings, by their paths."""
    found = {}
    for name in pool:
        if name.endswith(family._quirks.constants) and (match := _IN_A_LAYER.match(name)):
            tensor = pool.take(name)
            if tensor.type_name != "I64" or len(tensor.shape) != 1 or tensor.shape[0] > _MOST_CONSTANTS:
                raise tensor.error(f"is {tensor.type_name} of shape {tensor.shape}, where a short list of I64 belongs")
            found[match[1]] = tensor.window(0, range(1), range(tensor.shape[0]))[0].tolist()
    return found


def open_hugging_face(folder: Path) -> Checkpoint:
    configs, family = read_configs(folder)
    parts = _by_part(folder, configs[-1], family)
    pool = TensorPool(folder, parts.pop("text"))
    finder = WeightFinder(choose_scheme(pool, *configs), family._quirks)
    configs[-1] = configs[-1].with_values(_constants(pool, family))
    config = _judged_config(configs, family, finder.has)
    weights, custom = finder.weights(config), finder.custom_parameters(config)
    pool.require_all_taken()
    finder.scheme.report()
    scheme_for = partial(type(finder.scheme), settings=finder.scheme.settings)
    draft = draft_in_folder(folder, parts.pop("draft"), scheme_for, config, finder.has_plain_norms(config))
    encoders, unused = encoders_in_folder(folder, configs, family, parts, scheme_for)
    if size := sum(tensor.size for part in unused for tensor in parts[part]):
        warnings.warn(
            f"{folder}: skipping {', '.join(unused)} ({size / 1e6:,.0f} MB), which moejax can neither run nor save",
            stacklevel=2,
        )
    (sampling, metadata), end_ids = _generation(folder, configs, config)
    load_tokenizer = tokenizer_loader(folder)
    return Checkpoint(
        folder,
        config,
        weights,
        end_ids,
        load_tokenizer,
        metadata,
        encoders=encoders,
        sampling=sampling,
        draft=draft,
        custom_parameters=custom,
        unwritable=frozenset(_UNWRITABLE[part] for part in parts if part in _UNWRITABLE),
    )
