"""What a model needs before its first token, besides its weights: checked kernels and compiled programs."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from moejax.checkpoints import Checkpoint
from moejax.decoder import Decoder
from moejax.decoder.building import build, runtime_for
from moejax.inference.kv_cache import ROW_TOKENS, SMALLEST_POOL, KVCache, doublings
from moejax.inference.pages import pages_for
from moejax.inference.runner import Runner, largest_chunk
from moejax.inference.sampling import Sampler
from moejax.inference.step import StepInputs, as_table, whole_step
from moejax.jax_settings import numpy_rules
from moejax.kernels.attention import PAGE_TOKENS
from moejax.kernels.dispatch import LAYOUTS
from moejax.kernels.memory import held_type
from moejax.models.family import family_of
from moejax.nn.cache import LayerState, mixer_of
from moejax.nn.tree import bound
from moejax.parallel import Partition
from moejax.progress import progress
from moejax.quant.packed import weight_of


@numpy_rules()
def check_kernels(model: Decoder) -> Decoder:
    """Has those that generating needs checked now, by tracing its steps. Any other is when it is first needed."""
    runtime = model.runtime
    if not (runtime.kernels.inspector and runtime.kernels.support):
        return model
    partition = replace(runtime.partition, kernels=runtime.kernels.for_checking())
    checking = bound(model, replace(runtime, partition=partition))
    layers = list({jax.tree.structure(layer): layer for layer in checking.hooked_layers()}.values())
    pages = pages_for(SMALLEST_POOL)
    sizes = partition.splits, pages, PAGE_TOKENS, runtime.cache_dtype
    mixers = (mixer_of(layer.layer) for layer in layers)
    states = tuple(LayerState(None if mixer is None else mixer._state_shapes(*sizes)) for mixer in mixers)
    heights = doublings(largest_chunk(partition.device.platform) // ROW_TOKENS)
    tables = [as_table([], 1, 1), *(as_table([], height, ROW_TOKENS) for height in heights)]
    for table in progress(tables, desc="Checking kernels", unit="step", delay=2):
        inputs = StepInputs._make([table, np.zeros((len(table), pages), np.int32), table[:1, 0], None])
        jax.eval_shape(whole_step, checking, layers, states, inputs)
    return model


def _without_values(checkpoint: Checkpoint, partition: Partition, dtype: DTypeLike) -> Decoder:
    backend, weights = partition.kernels.backend, {}
    for name, spec in checkpoint.outline.specs.items():
        type_name = held_type(backend, spec.type_name, spec.shape)
        weights[name] = weight_of(type_name, spec.shape, LAYOUTS[backend], jax.ShapeDtypeStruct)
    return build(family_of(checkpoint.config).model, runtime_for(checkpoint.config, weights, partition, dtype), weights)


def _preparations(model: Decoder) -> Iterator[Callable[[], Any]]:
    """An accelerator's steps take far longer to compile than its weights to read, and may never be needed."""
    if model.runtime.kernels.backend != "cpu":
        yield partial(check_kernels, model)
        return
    cache = KVCache(Runner(model), 1, SMALLEST_POOL)
    yield partial(cache.program, 1, 1)
    sampler = Sampler(1, model.config.vocabulary_size, model.runtime.partition)
    yield partial(sampler.prepare, 1)
    yield sampler.warm_up
    yield partial(cache.program, 1, ROW_TOKENS)


def compile_until(is_read: Callable[[], bool], checkpoint: Checkpoint, partition: Partition, dtype: DTypeLike) -> None:
    """While other threads read the weights, of which programs need only the shapes."""
    if checkpoint.custom_modules or any(tensor.extras for tensor in checkpoint.tensors.values()):
        return  # its programs would be other ones
    for prepare in _preparations(_without_values(checkpoint, partition, dtype)):
        if is_read():
            return
        prepare()
