"""A checkpoint as its family is published for transformers: the inverse of `model`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moejax.checkpoints.checkpoint import Checkpoint
from moejax.checkpoints.draft.files import OWN_EMBEDDING, as_published
from moejax.checkpoints.draft.head import Tensors, layer_count
from moejax.checkpoints.encoder_files import StoredEncoders, unwritable
from moejax.checkpoints.generation import GENERATION_CONFIG, generation_config
from moejax.checkpoints.gguf.names import family_in_gguf
from moejax.checkpoints.hugging_face.encoder_export import encoder_keys, encoder_tensors, processor_files, token_names
from moejax.checkpoints.hugging_face.model import DELTA_KEYS, FULL_ATTENTION, LINEAR_ATTENTION
from moejax.checkpoints.hugging_face.safetensors_file import writing_shards
from moejax.checkpoints.hugging_face.vocabulary import tokenizer_as_files
from moejax.checkpoints.hugging_face.weights import Names
from moejax.checkpoints.output import write_json, write_text, writing_folder
from moejax.checkpoints.tensors.published import Order, from_published, home_of
from moejax.checkpoints.tensors.regrouped import in_turns
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.errors import MoejaxError
from moejax.kernels import RouterConfig
from moejax.models.family import FAMILIES, Family, quirks_of, weight_shapes
from moejax.models.files import differing_fields
from moejax.nn.config import ModelConfig
from moejax.nn.config_parts import DeltaNet
from moejax.quant.packed import FLOAT_TYPES, stored_bytes
from moejax.roles import FEED_FORWARD, TABLE, WeightName
from moejax.text import Tokenizer

_NULL_IS_NO_DEFAULT = ("q_lora_rank",)


def _first_type(family: Family) -> tuple[str, str]:
    """Returns the family's first `model_type` and its class. For a hybrid, that is the decoder without encoders."""
    return next(iter(family.model_types.items()))


def _beyond_transformers(config: ModelConfig, family: Family) -> Iterator[str]:
    """Yields the settings that transformers would silently ignore, or for which it could not load the weights."""
    if len(set(config.expert_counts)) > 1:
        yield f"uneven experts ({min(config.expert_counts)} to {config.expert_count} in a layer)"
    fixed: dict[str, Any] = {"qk_norm": family.qk_norm}
    usual: dict[str, Any] = {"embedding_scale": 1, "residual_scale": 1, "logit_divisor": 1, "shared_width": 0}
    if config.attention_scale and not math.isclose(config.attention_scale, config.head_size**-0.5, rel_tol=1e-7):
        usual["attention_scale"] = None
    fixed |= {name: value for name, value in usual.items() if name not in family.config_keys}
    if family._quirks.always_renormalises:  # their classes have no dense layers either
        fixed["dense_layers"] = ()
    if not family._quirks.hybrid:
        fixed["rotary_size"] = None
    if "shared_width" in family.config_keys and not config.shared_width:
        yield "a model without a shared expert"
    if config.delta:
        fixed["delta"] = replace(config.delta, gate="silu")
    fixed["router"] = RouterConfig(renormalise=config.router.renormalise or family._quirks.always_renormalises)
    fixed |= family._quirks.in_json.assumed(config)
    for name in differing_fields(config, fixed):
        if name != "router":
            yield f"{name}={getattr(config, name)}"
        elif config.sparse_layers:
            settings, usual = asdict(config.router).items(), asdict(fixed["router"])
            yield from (f"a router with {key}={value}" for key, value in settings if value != usual[key])


def family_in_transformers(config: ModelConfig, encoders: StoredEncoders | None = None) -> Family:
    """The family whose class computes what this model does. Without its encoders, a multimodal one is Qwen3-MoE."""
    family = family_in_gguf(config)
    alike = [each for each in FAMILIES if each.name == family.name]
    if family._quirks.multimodal and not family._quirks.hybrid:
        model_type = "qwen3_moe"
        if encoders:
            model_type = "qwen3_omni_moe" if encoders.is_omni else "qwen3_vl_moe"
        alike = [each for each in FAMILIES if model_type in each.model_types]
    family = min(alike, key=lambda each: len(list(_beyond_transformers(config, each))))
    if beyond := list(_beyond_transformers(config, family)):
        raise MoejaxError(
            f"transformers' {_first_type(family)[1]} cannot express {' or '.join(beyond)}; "
            'saving with the format "orbax" keeps any model'
        )
    return family


def _encoders_to_write(checkpoint: Checkpoint) -> StoredEncoders | None:
    family, encoders = family_in_gguf(checkpoint.config), checkpoint.encoders_to_keep()
    if not encoders:
        return None
    omni = bool(encoders.audio) and not family._quirks.hybrid
    if not (family._quirks.multimodal and encoders.vision and encoders.is_omni == omni):
        raise unwritable("transformers has no class for them with this decoder, though the other formats hold both")
    return encoders


def _multimodal_keys(
    text: dict[str, Any], family: Family, encoders: StoredEncoders, tokenizer: Tokenizer | None
) -> dict[str, Any]:
    """The config of the whole model, from its decoder's."""
    model_type = list(family.model_types)[1 if family._quirks.hybrid else 0]
    inner = {key: value for key, value in text.items() if key != "architectures"} | {"model_type": f"{model_type}_text"}
    shared = {key: text[key] for key in ("tie_word_embeddings", "torch_dtype")}
    keys = shared | encoder_keys(encoders, tokenizer) | {"text_config": inner}
    if encoders.is_omni:
        keys = shared | {"thinker_config": keys, "enable_audio_output": False}
    return {"architectures": [family.model_types[model_type]], "model_type": model_type} | keys


def _expert_keys(config: ModelConfig, family: Family) -> dict[str, Any]:
    keys = {"num_experts_per_tok": config.experts_per_token, family._quirks.expert_count_key: config.expert_count}
    if family._quirks.mixture != "mlp":  # Granite's class has none of the rest
        return keys
    return keys | {
        "norm_topk_prob": config.router.renormalise,
        "decoder_sparse_step": 1,
        "mlp_only_layers": config.dense_layers,
    }


def _hybrid_keys(config: ModelConfig, delta: DeltaNet) -> dict[str, Any]:
    keys: dict[str, Any] = {key: getattr(delta, field) for field, key in DELTA_KEYS.items()}
    keys["layer_types"] = [
        LINEAR_ATTENTION if layer in delta.layers else FULL_ATTENTION for layer in range(config.layer_count)
    ]
    share = config._rotary_size / config.head_size  # whose product with the head's size will be rounded down
    keys["partial_rotary_factor"] = (
        share if share * config.head_size >= config._rotary_size else math.nextafter(share, 1)
    )
    return keys


def _config_keys(config: ModelConfig, family: Family) -> dict[str, Any]:
    """Uses the keys of transformers 4, which 5 reads too. Floats must be written as floats, or it refuses them."""
    keys: dict[str, Any] = {
        "architectures": [_first_type(family)[1]],
        "model_type": _first_type(family)[0],
        "vocab_size": config.vocabulary_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.dense_width,
        "num_hidden_layers": config.layer_count,
        "num_attention_heads": config.head_count,
        "num_key_value_heads": config.key_head_count,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": float(config.norm_epsilon),
        "tie_word_embeddings": config.tied_embeddings,
        "max_position_embeddings": config.max_positions,
        "rope_theta": float(config.rope_theta),
    }
    if yarn := config.yarn:
        names = "factor", "beta_fast", "beta_slow", "attention_factor", "mscale_all_dim"
        numbers = {name: float(value) for name in names if (value := getattr(yarn, name))}
        if yarn.mscale_all_dim and yarn.attention_factor == 1:  # as published, which other programs rely on
            numbers["mscale"] = numbers["mscale_all_dim"]
            del numbers["attention_factor"]
        scaling = {"rope_type": "yarn", "original_max_position_embeddings": yarn.original_positions, **numbers}
        keys["rope_scaling"] = scaling if yarn.truncate else scaling | {"truncate": False}
    if config.delta:
        keys |= _hybrid_keys(config, config.delta)
    if family._quirks.multimodal and config.rope_sections:
        keys.setdefault("rope_scaling", {"rope_type": "default"})["mrope_section"] = config.rope_sections
    for name, key in family.config_keys.items():
        value = config._score_scale if name == "attention_scale" else getattr(config, name)
        keys[key] = value if name.endswith("width") else float(value)
    keys |= (_expert_keys(config, family) if family._has_experts else {}) | family._quirks.in_json.write(config)
    return {key: value for key, value in keys.items() if value is not None or key in _NULL_IS_NO_DEFAULT}


def _token_keys(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """A null is written out, or the class would supply an id of its own."""
    hashed = {checkpoint.config.ngrams.end_id} if checkpoint.config.ngrams else set()  # transformers takes the first
    ends = hashed | checkpoint.end_ids | (tokenizer.end_ids if tokenizer else set())
    named = tokenizer.eos_id if tokenizer else None
    in_order = sorted(
        (id_ for id_ in ends if id_ in range(checkpoint.config.vocabulary_size)),
        key=lambda id_: (id_ not in hashed, id_ != named, id_),
    )
    return {"bos_token_id": tokenizer.bos_id if tokenizer else None, "eos_token_id": in_order or None}


class _Destination(NamedTuple):
    """Where one matrix goes."""

    tensor: str
    shape: tuple[int, ...]  # of that tensor
    place: int = 0  # among the matrices of this size in it
    rows: Order | None = None  # where each goes, if they do not stay together


def _destinations(
    config: ModelConfig, family: Family, names: Names, name: WeightName, shape: tuple[int, ...]
) -> list[_Destination]:
    (layer, role), mixture = name, family._quirks.mixture
    if len(shape) < 3:
        if role == TABLE:
            return [_Destination(names.single(layer, role)[0].replace(".weight", ".shard_0.weight"), shape)]
        home = home_of(config, role, shape)
        return [_Destination(names.single(layer, home.role, mixture)[0], home.shape, rows=home.rows)]
    count, rows, columns = shape
    if not family._quirks.fuses_experts:
        return [_Destination(names.numbered(layer, mixture, role).format(expert), shape[1:]) for expert in range(count)]
    inward, outward = names.fused(layer, mixture)[-1]
    if role == "down":
        return [_Destination(outward, shape, expert) for expert in range(count)]
    half = 1 if role == "up" else 0  # an expert's gate comes first
    return [_Destination(inward, (count, 2 * rows, columns), 2 * expert + half) for expert in range(count)]


def _draft_tensors(checkpoint: Checkpoint) -> Tensors:
    return as_published(checkpoint.draft.to_keep(), checkpoint.config) if checkpoint.draft else {}


def _draft_keys(draft: Tensors) -> dict[str, Any]:
    if not draft:
        return {}
    return {"mtp_num_hidden_layers": layer_count(draft), "mtp_use_dedicated_embeddings": OWN_EMBEDDING in draft}


def _regrouped(checkpoint: Checkpoint) -> dict[str, tuple[WeightName, ...]]:
    """The tensors that are worked out from whole weights, and those weights."""
    if not quirks_of(checkpoint.config).interleaves_gate_and_up:
        return {}
    names, found = Names(), dict[str, tuple[WeightName, ...]]()
    for layer in checkpoint.config.sparse_layers:
        (inward, outward), (gate, up, down) = names.fused(layer, "mlp")[0], ((layer, role) for role in FEED_FORWARD)
        found |= {inward: (gate, up), outward: (down,)}
        found[names.single(layer, "gate_up_bias")[0]] = (layer, "gate_bias"), (layer, "up_bias")
    return found


def published_tensors(checkpoint: Checkpoint) -> list[tuple[WeightName | str, StoredTensor]]:
    """The model's weights, and then by their names in the file those that are regrouped, and the draft head's."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    regrouped = [(name, in_turns(*map(tensors.pop, parts))) for name, parts in _regrouped(checkpoint).items()]
    own = ((name, from_published(config, name[1]).inverse.of_tensor(tensor)) for name, tensor in tensors.items())
    return [*own, *regrouped, *_draft_tensors(checkpoint).items()]


@contextmanager
def writing_hugging_face(
    checkpoint: Checkpoint, path: Path, type_name: str
) -> Iterator[Callable[[WeightName | str, int, np.ndarray], None]]:
    """Writes all but the `published_tensors`, which are to be given in runs of rows, by their first byte."""
    encoders = _encoders_to_write(checkpoint)
    family, shapes = family_in_transformers(checkpoint.config, encoders), weight_shapes(checkpoint.config)
    names = Names.beside_encoders(encoders.is_omni) if encoders else Names()
    names, published = names.in_family(family._quirks), dict(published_tensors(checkpoint))
    others = encoder_tensors(encoders) if encoders else {}
    tokenizer = checkpoint.load_tokenizer() if checkpoint.load_tokenizer else None
    tokenizer_files = tokenizer_as_files(tokenizer) if tokenizer else None
    tokens = _token_keys(checkpoint, tokenizer)
    destinations = {
        name: _destinations(checkpoint.config, family, names, name, shape)
        for name, shape in shapes.items()
        if name in published
    }
    table = {each.tensor: (type_name, each.shape) for own in destinations.values() for each in own}
    table |= {name: (type_name, shape) for name, (shape, _) in others.items()}
    table |= {name: (type_name, tensor.shape) for name, tensor in published.items() if isinstance(name, str)}
    keys = _config_keys(checkpoint.config, family)
    constants = {names.at_path(key): keys.pop(key) for key in list(keys) if key.endswith(family._quirks.constants)}
    table |= {name: ("I64", (len(values),)) for name, values in constants.items()}

    def write_rows(name: WeightName | str, start: int, data: np.ndarray) -> None:
        if isinstance(name, str):
            return write(name, start, data)
        size = stored_bytes(type_name, shapes[name][-2:])
        matrix, within = divmod(start, size)
        tensor, _, place, rows = destinations[name][matrix]
        if rows is None:
            return write(tensor, place * size + within, data)
        width = size // len(rows)
        for row, values in zip(rows[within // width :], data.reshape(-1, width), strict=False):
            write(tensor, int(row) * width, values)

    with writing_folder(path) as folder, writing_shards(folder, table) as write:
        settings = keys | tokens | {"torch_dtype": FLOAT_TYPES[type_name].name}
        settings |= _draft_keys(_draft_tensors(checkpoint))
        write_json(
            folder / "config.json", _multimodal_keys(settings, family, encoders, tokenizer) if encoders else settings
        )
        write_json(folder / GENERATION_CONFIG, generation_config(checkpoint.sampling, checkpoint.metadata) | tokens)
        if tokenizer_files:
            write_text(folder / "tokenizer.json", tokenizer_files[0])
            markers = token_names(encoders, tokenizer) if encoders and tokenizer else {}
            write_json(folder / "tokenizer_config.json", tokenizer_files[1] | markers)
        if encoders:
            for name, values in processor_files(encoders).items():
                write_json(folder / name, values)
        for name, (_, read) in others.items():
            write(name, 0, np.ascontiguousarray(read(), FLOAT_TYPES[type_name]).view(np.uint8))
        for name, numbers in constants.items():
            write(name, 0, np.array(numbers, np.int64).view(np.uint8))
        yield write_rows
