"""Making a `LanguageModel`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Int

from moejax.api.language_model import LanguageModel
from moejax.api.model_loader import MeshSizes, ModelLoader
from moejax.api.saving import with_adapter_from
from moejax.api.starting import check_kernels
from moejax.checkpoints import Checkpoint, open_checkpoint
from moejax.checkpoints.gguf.names import label_of
from moejax.checkpoints.live import custom_arrays, is_random_key, with_adapter
from moejax.checkpoints.mmproj import given_mmproj
from moejax.checkpoints.sources import approve_any
from moejax.checkpoints.vocabulary import byte_tokenizer
from moejax.compress.on_load import outline_after_packing
from moejax.compress.replacing import shape_following
from moejax.decoder import Decoder
from moejax.decoder.building import Make, Weights, build, custom_modules, initial_values, listed, swapped
from moejax.errors import CheckpointError, MoejaxError, require_integer, require_kind
from moejax.kernels.dispatch import FUSED_MAX_WIDTH
from moejax.media.encoders import Encoders
from moejax.models.family import Outline, family_of, weight_shapes
from moejax.nn.block import Runtime
from moejax.nn.config import ModelConfig
from moejax.nn.tree import value_of
from moejax.parallel.mesh import AUTO
from moejax.paths import local_path
from moejax.program_cache import keeping_programs
from moejax.sizes import parse_size
from moejax.text import Tokenizer


def _with_stored_parameters(model: Decoder, checkpoint: Checkpoint) -> Decoder:
    """In place of the model's custom parameters, wherever the checkpoint has them."""
    arrays, values = custom_arrays(model), {}
    for path, node in model.custom_variables().items():
        if read := checkpoint.custom_parameters.get(path):
            if is_random_key(old := value_of(node)):
                values[path] = jax.random.wrap_key_data(jnp.asarray(read(arrays[path])), impl=jax.random.key_impl(old))
            else:
                values[path] = read(jax.ShapeDtypeStruct(shape_following(node, model.config, path), old.dtype))
    return model.with_weights({}, model.runtime.partition.replicate(values))


def _model_of(
    checkpoint: Checkpoint, runtime: Runtime, weights: Weights, swap: Mapping[str, Make], allow_mismatch: bool
) -> Decoder:
    """The family's tree, with the user's modules in it."""
    # `make` gets whole stock modules, with zeros for any weight that it dropped before the model was saved.
    dropped = {name: shape for name, shape in weight_shapes(checkpoint.config).items() if name not in weights}
    zeros: Any = {name: np.broadcast_to(np.float32(0), shape) for name, shape in dropped.items()}
    model = build(family_of(checkpoint.config).model, runtime, {**weights, **zeros})
    if not checkpoint.custom_modules:
        model = with_adapter(_with_stored_parameters(model, checkpoint), checkpoint.adapter)
    for pattern, make in swap.items():
        model = swapped(model, pattern, make)
    if not checkpoint.custom_modules:
        return model

    def differing(saved: Iterable[Any], given: Iterable[Any]) -> list[Any]:
        return sorted(set(saved) ^ set(given), key=str)

    modules = custom_modules(model)
    if not allow_mismatch and (paths := differing(checkpoint.custom_modules.items(), modules.items())):
        path = paths[0][0]
        raise CheckpointError(
            f"{checkpoint.path} was saved with {checkpoint.custom_modules.get(path, 'no custom module')} at {path}, "
            f"and swap gives {modules.get(path, 'none')}. If that is meant, pass allow_mismatch=True"
        )
    unmatched = differing(checkpoint.custom_parameters, model.custom_variables())
    unmatched += [label_of(model.config, name, ()) for name in differing(checkpoint.tensors, model.weight_shapes())]
    if unmatched:
        raise CheckpointError(f"only one of {checkpoint.path} and the swapped model has {unmatched[0]}")
    model = _with_stored_parameters(model.with_weights(weights), checkpoint)  # `make` may have changed either kind
    return with_adapter(model, checkpoint.adapter)


@keeping_programs()
def load(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantize: str | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    memory: str | int | None = None,
    mesh: MeshSizes = None,
    placement: Int[ArrayLike, "*layers experts"] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    allow_mismatch: bool = False,
    swap: Mapping[str, Make] | None = None,
    mmproj: str | os.PathLike[str] | None = None,
    context: int | None = None,
    experts_per_token: int | None = None,
    fused: bool = True,
    fused_max_width: int = FUSED_MAX_WIDTH,
) -> LanguageModel:
    """Loads a model, and returns a `LanguageModel`.

    Args:
        source: A GGUF file, a folder, a repository on the hub such as "owner/name:Q4_K_M", or an alias such as "30b".
        revision: A branch, tag or commit of that repository.
        quantize: A preset such as "Q8_0" or "Q4_K_M", which packs a float checkpoint as it loads.
        dtype: The type of activations. The default is float32 on a CPU, and bfloat16 on an accelerator.
        backend: "auto", "reference", "cpu", "gpu" or "tpu". A backend that you name never falls back.
        memory: The most that weights may take on each device, such as "8GB". Experts beyond it are offloaded.
        mesh: The sizes of the axes, such as {"data": 2, "expert": 4}, or "auto" for all devices. The default is one
            device.
        placement: Each expert's device, as `balance_experts` gives it.
        adapter: A LoRA adapter, as llama.cpp's GGUF file or PEFT's folder.
        allow_mismatch: Accepts an adapter that was made for another model, or other modules than a folder was saved
            with.
        swap: Modules of your own, as {pattern: make}. See `LanguageModel.swap`.
        mmproj: llama.cpp's file of encoders, in place of the checkpoint's own.
        context: The limit on prompt plus reply. The default is the model's.
        experts_per_token: How many experts each token takes, in place of the model's number.
        fused: Runs each feed-forward layer as one operation, if it is no wider than `fused_max_width`.
    """
    room = None if memory is None else parse_size("memory", memory)
    choose = partial(ModelLoader.choose, backend, mesh, dtype, fused=fused, fused_max_width=fused_max_width)
    loader = choose()
    approve = approve_any if quantize else loader.require_room_for_download
    checkpoint = open_checkpoint(source, approve, revision)
    if swap is not None:
        require_kind("swap", swap, Mapping, "a dict from patterns to what makes the new modules")
    if checkpoint.custom_modules and swap is None:
        raise CheckpointError(
            f"{checkpoint.path} was saved with {listed(checkpoint.custom_modules)}. No code is stored, so give it "
            "again, as swap={pattern: make} or --swap"
        )
    if context is not None:
        require_integer("for this model, the context", context, 1, checkpoint.config.max_positions)
    if experts_per_token is not None:
        checkpoint.config._check_experts_per_token(experts_per_token)
    if mmproj is not None:
        checkpoint = replace(checkpoint, encoders=given_mmproj(local_path(mmproj), checkpoint))
    if adapter is not None:
        checkpoint = with_adapter_from(local_path(adapter), checkpoint, allow_mismatch)
    outline = outline_after_packing(checkpoint, quantize)
    if mesh == AUTO:
        loader = choose(outline)
    runtime, weights = loader.read_checkpoint(checkpoint, outline, placement, context, room)
    model = check_kernels(_model_of(checkpoint, runtime, weights, swap or {}, allow_mismatch))
    load_tokenizer = cache(checkpoint.load_tokenizer) if checkpoint.load_tokenizer else None
    lm = LanguageModel(
        model,
        context=context and int(context),
        _load_tokenizer=load_tokenizer,
        _end_ids=checkpoint.end_ids,
        _sampling=checkpoint.sampling,
        _draft=checkpoint.draft,
        _unwritable=checkpoint.unwritable,
        _metadata=checkpoint.metadata,
        _files=frozenset(checkpoint.files),
        _encoders=Encoders(checkpoint.encoders, load_tokenizer, model.runtime),
    )
    return lm.route(experts_per_token)


def with_adapter_file(lm: LanguageModel, path: Path, allow_mismatch: bool) -> LanguageModel:
    """What `load` would give with this adapter, on the same copy of the weights."""
    before = lm._described(lm.config)
    after, encoders = with_adapter_from(path, before, allow_mismatch, lm.model), lm._encoders
    if after.encoders is not before.encoders:
        encoders = Encoders(after.encoders, lm._load_tokenizer, lm.model.runtime)
    return replace(lm, model=check_kernels(with_adapter(lm.model, after.adapter)), _encoders=encoders)


def _tokenizer(source: Tokenizer | str | os.PathLike[str]) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if source == "bytes":
        return byte_tokenizer()
    if not (load_tokenizer := open_checkpoint(source).load_tokenizer):
        raise MoejaxError(f"{source} has no tokenizer")
    return load_tokenizer()


def init(
    config: ModelConfig,
    seed: int = 0,
    *,
    tokenizer: Tokenizer | str | os.PathLike[str] | None = None,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    mesh: MeshSizes = None,
) -> LanguageModel:
    """Returns a `LanguageModel` with random float32 weights, which are the same on any mesh.

    `tokenizer` is another model's, a checkpoint to take one from, or "bytes", which has 259 tokens. The other keywords
    are those of `load`.
    """
    require_kind("the config", config, ModelConfig)
    chosen = None if tokenizer is None else _tokenizer(tokenizer)
    if chosen and chosen.size > config.vocabulary_size:
        raise MoejaxError(
            f"the tokenizer has {chosen.size:,} tokens, and the vocabulary only {config.vocabulary_size:,}"
        )
    require_integer("seed", seed, 0, 2**64 - 1)
    shapes = weight_shapes(config)
    outline = Outline(config, dict.fromkeys(shapes, "F32"), table_on_disk=False)
    runtime, weights = ModelLoader.choose(backend, mesh, dtype, outline).read(
        outline, lambda name, part: initial_values(seed, name, shapes[name], part), "a float32 model of this config"
    )
    model = check_kernels(build(family_of(config).model, runtime, weights, seed))
    return LanguageModel(model, _load_tokenizer=(lambda: chosen) if chosen else None)
