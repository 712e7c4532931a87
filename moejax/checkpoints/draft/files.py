"""Reading and writing a draft head, in the names and form of either format."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moejax.checkpoints.draft.head import PUBLISHED, DraftHead, Tensors, layer_count, renumbered
from moejax.checkpoints.gguf.container import read_gguf
from moejax.checkpoints.gguf.names import OWN_VERSION, label_of, tensor_name
from moejax.checkpoints.gguf.writer import write_tensors
from moejax.checkpoints.hugging_face.weights import Names
from moejax.checkpoints.schemes import Scheme
from moejax.checkpoints.tensors.published import from_published
from moejax.checkpoints.tensors.stored import RawTensor, StoredTensor, TensorPool, held_open
from moejax.checkpoints.tensors.validation import MERGED
from moejax.checkpoints.tensors.views import Joined, Matrix, Rows, Stack, decoded
from moejax.errors import CheckpointError
from moejax.models.family import quirks_of, weight_shapes
from moejax.nn.config import ModelConfig
from moejax.quant.packed import FLOAT_TYPES
from moejax.roles import FEED_FORWARD, ROLES, Shape, WeightName

# A draft head in the other format's names and form. Each of its layers is like one of the model's with attention.

_NAMES, _MIXTURE = Names(PUBLISHED), "mlp"
_AROUND_THE_LAYER = {
    "blk.0.nextn.eh_proj.weight": "mtp.fc.weight",
    "blk.0.nextn.enorm.weight": "mtp.pre_fc_norm_embedding.weight",
    "blk.0.nextn.hnorm.weight": "mtp.pre_fc_norm_hidden.weight",
    "blk.0.nextn.shared_head_norm.weight": "mtp.norm.weight",
}
OWN_EMBEDDING = "mtp.embed_tokens.weight"
_OWN_HEAD = "blk.0.nextn.shared_head_head.weight", "mtp.lm_head.weight"
_OPTIONAL = dict([("blk.0.nextn.embed_tokens.weight", OWN_EMBEDDING), _OWN_HEAD])


def _one_layer(config: ModelConfig) -> ModelConfig:
    delta = config.delta and replace(config.delta, layers=())
    return replace(config, layer_count=1, delta=delta, dense_layers=(), expert_counts=(), window=None, ngrams=None)


def _layer_shapes(config: ModelConfig) -> dict[str, Shape]:
    """Returns the shapes of the weights in one layer of the head, by role."""
    return {role: shape for (layer, role), shape in weight_shapes(_one_layer(config)).items() if layer == 0}


def _gguf_shapes(config: ModelConfig, layers: int) -> dict[str, Shape]:
    """Returns the shapes of all the tensors that llama.cpp requires of a head, by name."""
    hidden, shapes = config.hidden_size, dict[str, Shape]()
    for layer in range(layers):
        shapes |= {label_of(config, (layer, role), shape): shape for role, shape in _layer_shapes(config).items()}
        for name in _AROUND_THE_LAYER:
            shapes[name.replace("blk.0", f"blk.{layer}")] = (hidden, 2 * hidden) if "eh_proj" in name else (hidden,)
    return shapes


def _published_names(config: ModelConfig, layers: int) -> dict[str, str]:
    """Maps GGUF's names to the published ones, for all tensors but the experts."""
    roles = {*_layer_shapes(config), *FEED_FORWARD, "router"}
    return (_AROUND_THE_LAYER | _OPTIONAL) | {
        label_of(config, (layer, role), ()): _NAMES.single(layer, role, _MIXTURE)[0]
        for layer in range(layers)
        for role in ROLES
        if role in roles
    }


def norm_from_published(config: ModelConfig, name: str, tensor: StoredTensor, back: bool = False) -> StoredTensor:
    """Converts a norm from its published form, or `back` to it. Any other tensor stays as it is."""
    if "norm" not in name or len(tensor.shape) != 1:
        return tensor
    form = from_published(config, "norm")
    return (form.inverse if back else form).of_tensor(tensor)


def _stack_experts(rest: dict[str, StoredTensor], layer: int) -> dict[str, StoredTensor]:
    """Removes a layer's experts from `rest`, and returns them as stacks by role."""
    (inward, outward), stacks = _NAMES.fused(layer, _MIXTURE)[0], dict[str, StoredTensor]()
    if outward in rest and inward in rest and len(rest[inward].shape) == 3:
        both, width = rest.pop(inward), rest[outward].shape[-1]
        if both.shape[1] == 2 * width:
            return {"gate": Rows.of(both, 0, width), "up": Rows.of(both, width, width), "down": rest.pop(outward)}
    for role in FEED_FORWARD:
        pattern, matrices = _NAMES.numbered(layer, _MIXTURE, role), list[StoredTensor]()
        while (name := pattern.format(len(matrices))) in rest:
            matrices.append(rest.pop(name))
        if len({(matrix.type_name, matrix.shape) for matrix in matrices}) == 1:
            stacks[role] = Stack.of(matrices)
        elif (name := _NAMES.stacked(layer, _MIXTURE).format(role)) in rest:
            stacks[role] = rest.pop(name)
    return stacks


def _still_fits(tensors: Tensors, config: ModelConfig) -> bool:
    """Says whether a head from a GGUF file fits the model, which may have changed since.

    The head may have merged tensors and scales.
    """
    shapes = _gguf_shapes(config, layer_count(tensors))
    of_any_layer = {tensor_name(0, role, stacked) for role in ROLES for stacked in (False, True)}
    return all(
        math.prod(tensor.shape) == math.prod(shapes.get(name, (0,)))
        for name, tensor in tensors.items()
        if len(tensor.shape) > 1 and (name in shapes or name in of_any_layer) and name != tensor_name(0, "qkv")
    )


def as_gguf(tensors: Tensors, config: ModelConfig) -> Tensors | None:
    """Converts to GGUF's form. Returns None if llama.cpp would refuse it in this model, as after pruning."""
    if not any(name.startswith(PUBLISHED) for name in tensors):
        return tensors if _still_fits(tensors, config) else None
    rest, layers, found = dict(tensors), layer_count(tensors), {}
    for label, name in _published_names(config, layers).items():
        if name in rest:
            found[label] = norm_from_published(config, label, rest.pop(name))
    for layer in range(layers):
        found |= {tensor_name(layer, role, True): stack for role, stack in _stack_experts(rest, layer).items()}
    shapes = dict.fromkeys(found.keys() & _OPTIONAL, (config.vocabulary_size, config.hidden_size))
    fits = {name: tensor.shape for name, tensor in found.items()} == _gguf_shapes(config, layers) | shapes
    return found if fits and not rest else None


def _with_scales(tensors: Tensors) -> dict[str, StoredTensor]:
    """Applies the scale that NVFP4 conversions add to each matrix, and drops their scales for inputs."""
    rest = {name: tensor for name, tensor in tensors.items() if not name.endswith((".scale", ".input_scale"))}
    for name, tensor in rest.items():
        if scale := tensors.get(name.removesuffix("weight") + "scale"):
            column = replace(scale, shape=(math.prod(scale.shape), 1))
            rest[name] = decoded(replace(tensor, extras={"multipliers": column}))
    return rest


def _split_merged(rest: dict[str, StoredTensor], config: ModelConfig, layer: int) -> None:
    if both := rest.pop(tensor_name(layer, "gate_up", True), None):
        width = both.shape[-2] // 2
        for index, role in enumerate(MERGED["gate_up"]):
            rest[tensor_name(layer, role, True)] = Rows.of(both, index * width, width)
    if joined := rest.pop(tensor_name(layer, "qkv"), None):
        keys = config.key_head_count * config.head_size
        queries = joined.shape[0] - 2 * keys
        for role, first, count in zip(MERGED["qkv"], (0, queries, queries + keys), (queries, keys, keys), strict=True):
            rest[tensor_name(layer, role)] = Rows.of(joined, first, count)


def _published_experts(rest: dict[str, StoredTensor], config: ModelConfig, layer: int) -> dict[str, StoredTensor]:
    """Removes a layer's experts from `rest`, and returns them in their published form."""
    labels = [tensor_name(layer, role, True) for role in FEED_FORWARD]
    if not all(label in rest and len(rest[label].shape) == 3 for label in labels):
        return {}
    gate, up, down = stacks = [rest.pop(label) for label in labels]
    if quirks_of(config).fuses_experts and gate.shape == up.shape:
        return dict(zip(_NAMES.fused(layer, _MIXTURE)[0], (Joined.of(decoded(gate), decoded(up)), down), strict=True))
    return {
        _NAMES.numbered(layer, _MIXTURE, role).format(expert): Matrix.of(stack, expert)
        for role, stack in zip(FEED_FORWARD, stacks, strict=True)
        for expert in range(stack.shape[0])
    }


def as_published(tensors: Tensors, config: ModelConfig) -> Tensors:
    """Converts to the published form. A tensor of no known role keeps its name.

    transformers ignores these tensors, so they need not fit the model.
    """
    if all(name.startswith(PUBLISHED) for name in tensors):
        return tensors
    rest, layers, found = _with_scales(tensors), layer_count(tensors), dict[str, StoredTensor]()
    for layer in range(layers):
        _split_merged(rest, config, layer)
        found |= _published_experts(rest, config, layer)
    names = _published_names(config, layers)
    for label, tensor in rest.items():
        if "inp_shexp" in label:  # which GGUF may hold as a vector
            tensor = replace(tensor, shape=(1, tensor.shape[-1]))
        found[names.get(label, label.replace("blk.", "mtp.layers."))] = norm_from_published(config, label, tensor, True)
    return found


# A draft head as a model of one layer, to run.


class HeadWeights(NamedTuple):
    config: ModelConfig
    tensors: dict[WeightName, StoredTensor]  # without an embedding or a head, unless it has its own
    custom: dict[str, StoredTensor]  # by their paths in `DraftHeadModel`


def _config_of(tensors: Tensors, config: ModelConfig) -> ModelConfig:
    """Returns the head's own config. It may have more experts than the model, if that has been pruned."""
    routers = (
        tensor for name, tensor in tensors.items() if name.endswith((".ffn_gate_inp.weight", ".mlp.gate.weight"))
    )
    count = next((router.shape[0] for router in routers), config.expert_count)
    config = replace(_one_layer(config), expert_count=count, experts_per_token=min(count, config.experts_per_token))
    return replace(config, tied_embeddings=False) if tensors.keys() & {*_OWN_HEAD} else config


def weights_to_run(head: DraftHead, config: ModelConfig) -> HeadWeights:
    """Returns the weights of the head's first layer. Qwen's heads have only one."""
    stored = head.whole("run", "draft='lookup' needs none")
    config = _config_of(stored, config)
    tensors = _with_scales(as_gguf(stored, config) or {})
    _split_merged(tensors, config, 0)
    for label, shape in _gguf_shapes(config, 1).items():
        if label not in tensors or tensors[label].shape not in (shape, shape[1:] if shape[0] == 1 else shape):
            raise CheckpointError(f"the draft head does not fit the model, which needs a {label} of shape {shape}")
        tensors[label] = tensors[label] if tensors[label].shape == shape else replace(tensors[label], shape=shape)
    weights: dict[WeightName, StoredTensor] = {
        (0, role): tensors[label_of(config, (0, role), shape)] for role, shape in _layer_shapes(config).items()
    }
    for label, role in zip(_OPTIONAL, ("embedding", "head"), strict=True):
        if label in tensors and tensors[label].shape == (config.vocabulary_size, config.hidden_size):
            weights[None, role] = tensors[label]
    custom = {name.removeprefix(PUBLISHED): tensors[label] for label, name in _AROUND_THE_LAYER.items()}
    return HeadWeights(config, weights | {(None, "norm"): custom.pop("norm.weight")}, custom)


# A draft head in a GGUF file of its own: in a saved folder, or beside a model that it does not fit.

KIND = "draft"  # its general.type


def draft_name(model: Path) -> str:
    """Names the head's file, with a prefix that keeps programs from taking it for a model."""
    return f"mtp-{model.stem}.gguf"


def draft_of(raw: Iterable[RawTensor], first_block: int = 0) -> DraftHead | None:
    """Makes a head from tensors of a GGUF file."""
    if not (held := held_open(raw)):
        return None
    tensors = renumbered({tensor.name: tensor for tensor in held}, -first_block)
    return DraftHead(lambda: tensors, frozenset(tensor.path for tensor in held))


def read_draft(path: Path) -> DraftHead | None:
    try:
        settings, raw = read_gguf(path)
        settings.require_version(1, OWN_VERSION)
        settings.choice("general.type", [KIND])
        return draft_of(raw)
    except CheckpointError as error:
        damage = str(error)

    def fail() -> Tensors:
        raise CheckpointError(damage)

    return DraftHead(fail, frozenset())


def write_draft(path: Path, tensors: Tensors) -> None:
    write_tensors(path, KIND, tensors)


# The draft head among a Hugging Face folder's tensors.

IN_THE_HEAD = re.compile(r"^(.*?\.)??mtp\.")


def _columns(name: str, config: ModelConfig) -> int:
    """Returns a matrix's number of columns, which packed codes do not reveal."""
    if "down_proj" in name:
        return config.shared_width if "shared_expert" in name else config.expert_width or config.dense_width
    if "o_proj" in name:
        return config.head_count * config.head_size
    return config.hidden_size * (2 if ".fc." in name else 1)


def _read(
    folder: Path, raw: Sequence[RawTensor], scheme_for: Callable[[TensorPool], Scheme], config: ModelConfig, plain: bool
) -> Tensors:
    scheme, tensors = scheme_for(pool := TensorPool(folder, raw)), {}
    for tensor in raw:
        if tensor.type_name not in FLOAT_TYPES and tensor.name in pool.left():
            weight = tensor.name.rpartition(".")[0] + ".weight"
            name = weight if scheme.has(weight) else tensor.name
            tensors[name] = decoded(scheme.matrices(name, _columns(name, config)))
    for name in list(pool.left()):
        tensors[name] = norm_from_published(config, name, scheme.floats(name), True) if plain else scheme.floats(name)
    return {IN_THE_HEAD.sub(PUBLISHED, name): tensor for name, tensor in tensors.items()}


def draft_in_folder(
    folder: Path,
    raw: Sequence[RawTensor],
    scheme_for: Callable[[TensorPool], Scheme],
    config: ModelConfig,
    plain_norms: bool,
) -> DraftHead | None:
    """`plain_norms` says that the norms already have the 1 added, as in MLX's folders."""
    if not (held := held_open(raw)):
        return None
    files = frozenset(tensor.path for tensor in held)
    return DraftHead(partial(_read, folder, held, scheme_for, config, plain_norms), files)
