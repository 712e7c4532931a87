"""Operations at the real models' sizes, on operands that are only shapes."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import ShapeDtypeStruct as Shaped
from jax.sharding import NamedSharding

from moejax.checkpoints.presets import PRESETS, preset_types, q4_k_m
from moejax.decoder.building import build, runtime_for
from moejax.decoder.programs import run_program
from moejax.inference.kv_cache import ROW_TOKENS
from moejax.inference.sampling import sample
from moejax.inference.step import StepInputs, as_table, compile_step, run_steps, whole_step
from moejax.kernels import ExpertChoice, attention, experts, matmul
from moejax.kernels.attention import PAGE_TOKENS
from moejax.kernels.dispatch import LAYOUTS
from moejax.kernels.formulas import XLA
from moejax.kernels.input_gradient import input_gradient
from moejax.kernels.memory import held_type
from moejax.kernels.offloading.store import ExpertStore
from moejax.kernels.tiles import Tiling, tile_in_order
from moejax.kernels.weight_gradient import weight_gradient
from moejax.models.family import Outline, family_of
from moejax.nn.cache import Cache, LayerState, auxiliaries_of, mixer_of
from moejax.parallel import MeshPartition
from moejax.parallel.holding import factor_axes, resized, specs_of
from moejax.quant import AdaptedWeight, LowRank, take_rows
from moejax.quant.packed import OffloadedWeight, weight_of
from moejax.roles import EXPERT_MAP, FEED_FORWARD
from moejax.training.gradients import Loss, gradients
from moejax.training.optimizer import Optimizer
from moejax.training.parameters import targeted, trainable, with_trained
from moejax.training.settings import Training
from tests.support.families import PUBLISHED_SHAPES
from tests.support.rehearsal import rehearse, release
from tests.support.steps import step_of

CONTEXT = 8192


def whole_config(model):
    """Of the families that have no alias, only the first four layers."""
    return PRESETS[model] if model in PRESETS else PUBLISHED_SHAPES[model](4)


def outline_of(model, mix, layers=2):
    """Of two layers in Q4_K_M, the second has the wider types, and only the first may be recurrent."""
    config = whole_config(model)
    if layers and layers < config.layer_count:
        config = replace(config, window=config.window and replace(config.window, layers=(0,)))
        config = replace(config, layer_count=layers, delta=config.delta and replace(config.delta, layers=(0,)))
    outline = q4_k_m(config)
    if config.swiglu:
        outline = Outline(config, preset_types("MXFP4_MOE", config, with_imatrix=False))
    types = {name: kind if kind == "F32" or mix == "Q4_K_M" else mix for name, kind in outline.types.items()}
    return Outline(outline.config, types)


def _abstract_weight(backend, type_name, shape):
    return weight_of(held_type(backend, type_name, shape), shape, LAYOUTS[backend], Shaped)


def _placed(partition, spec, backend=None):
    splits, axis = partition.splits, partition.splits.axis(spec.role, len(spec.shape))
    share = _abstract_weight(backend or partition.kernels.backend, spec.type_name, splits.share(spec))
    if not isinstance(partition, MeshPartition):
        return share

    def joined(plane, axes):
        shape = [size * (splits.devices if index == axis else 1) for index, size in enumerate(plane.shape)]
        return Shaped(shape, plane.dtype, sharding=NamedSharding(partition.mesh, axes))

    return resized(jax.tree.map(joined, share, specs_of(share, axis)), axis, times=splits.devices)


def abstract_model(partition, outline, backend=None):
    config, weights = outline.config, {name: _placed(partition, spec, backend) for name, spec in outline.specs.items()}
    if isinstance(partition, MeshPartition):
        weights |= {(layer, EXPERT_MAP): Shaped((config.expert_count,), jnp.int32) for layer in config.sparse_layers}
    return build(family_of(config).model, runtime_for(config, weights, partition, jnp.bfloat16), weights)


def _cache(model, capacity, paged=False):
    partition = model.runtime.partition

    def state(mixer):
        sizes = (capacity // PAGE_TOKENS, PAGE_TOKENS) if paged and not mixer._recurrent else (1, capacity)
        shapes = mixer._state_shapes(partition.splits, *sizes, jnp.bfloat16)
        sharding = partition.cache_sharding(1, mixer._recurrent)
        return jax.tree.map(lambda like: like.update(sharding=sharding), shapes)

    def layer_state(layer):
        auxiliary = {name: state(block) for name, block in auxiliaries_of(layer).items()}
        return LayerState(state(mixer_of(layer)), auxiliary=auxiliary or None)

    states = tuple(map(layer_state, model.layers))
    return Cache(states, Shaped((1,), jnp.int32), capacity)


def _one_tile(kernels, x, weight):
    tokens = x.shape[1]
    return kernels.target.pallas.multiply_tiles(
        kernels.target, Tiling(tokens, 2), x, tile_in_order(tokens, tokens), [weight]
    )


def _adapted(model, outline):
    partition, settings, adapted = model.runtime.partition, Training(), {}
    targets = targeted(model, settings)
    for name, spec in outline.specs.items():
        if name in targets:
            *experts, rows, columns = spec.shape
            shapes = (*experts, settings.lora_rank, columns), (*experts, rows, settings.lora_rank)
            axes = factor_axes(len(spec.shape), partition.splits.axis(spec.role, len(spec.shape)))
            factors = [Shaped(shape, jnp.float32) for shape in shapes]
            if isinstance(partition, MeshPartition):
                shardings = (NamedSharding(partition.mesh, specs_of(*each)) for each in zip(factors, axes, strict=True))
                factors = [factor.update(sharding=next(shardings)) for factor in factors]
            adapted[name] = AdaptedWeight(_placed(partition, spec), LowRank(*factors, 2.0))
    return model.with_weights(adapted)


def _train(tokens, model, lora_rank=8):
    """As `Trainer` does, with a row for each row of the mesh."""
    partition, settings = model.runtime.partition, Training(steps=200, lora_rank=lora_rank).with_defaults()
    step, optimizer = step_of(np.zeros(tokens + 1, int), rows=partition.data_size), Optimizer(partition, settings, None)
    state = optimizer.first_state(first := trainable(model, settings), {})
    if lora_rank:  # nobody keeps a new adapter, as the caller does the model
        release(first)
    model = with_trained(model, state.parameters)
    optimizer.update(state, gradients(model, state.parameters, Loss(), step, settings)[0])


def _inputs(tokens, cache):
    table = as_table([], -(-tokens // ROW_TOKENS), min(tokens, ROW_TOKENS))
    return StepInputs(table, np.zeros((len(table), cache.capacity // PAGE_TOKENS), np.int32), cache.lengths)


def _infer(tokens, model, cache):
    inputs = _inputs(tokens, cache)
    run_steps(cache.layers, [(compile_step(model, model.hooked_layers(), cache.layers, inputs), inputs)])


def _offloaded(model, outline):
    """The experts of every layer but the first."""
    stacks = {name: spec for name, spec in outline.specs.items() if len(spec.shape) == 3 and name[0]}
    sources = {layer: {role: stacks[layer, role] for role in FEED_FORWARD} for layer, _ in stacks}
    store = ExpertStore(sources, lambda: sources, 0, True)
    return model.with_weights({
        name: OffloadedWeight(Shaped(spec.shape[:1], jnp.int32), store, spec.role, spec.type_name, *spec.shape[1:])
        for name, spec in stacks.items()
    })  # fmt: skip


def rehearse_operation(partition, outline, name, tokens):
    """Steps are taken just as the product takes them."""
    model = abstract_model(partition, outline)
    if name in ("lora_step", "whole_lora_step"):
        return rehearse(partition, partial(_train, tokens), _adapted(model, outline))
    if name in ("full_step", "whole_full_step"):
        return rehearse(partition, partial(_train, tokens, lora_rank=0), model)
    if name in ("step", "whole_step", "adapted_step", "offloaded_step"):
        model = _offloaded(model, outline) if name == "offloaded_step" else model
        model = _adapted(model, outline) if name == "adapted_step" else model
        cache = _cache(model, max(CONTEXT, 2 * tokens), paged=True)
        return rehearse(partition, partial(_infer, tokens), model, cache)
    function, operands, donated = operation(partition, outline, name, tokens)
    run = partial(run_program, partition, lambda _, *operands: function(*operands), None, donated=donated)
    return rehearse(partition, run, *operands)


def operation(partition, outline, name, tokens, loaded_for=None):
    """A function, its operands, and which of them it uses up."""
    config, kernels, model = outline.config, partition.kernels, abstract_model(partition, outline, loaded_for)
    k, counts = config.experts_per_token, (config.head_count, config.key_head_count, config.key_head_count)
    x, ids = Shaped((tokens, config.hidden_size), jnp.bfloat16), Shaped((tokens, k), jnp.int32)
    dy, prompt = Shaped((tokens, k, config.expert_width), jnp.float32), Shaped((tokens,), jnp.int32)
    cache, weights = _cache(model, max(CONTEXT, 2 * tokens)), model.weights()

    def of(*roles):
        return [weights[None if role == "head" else 1, role] for role in roles]

    if name == "step":
        cache = _cache(model, cache.capacity, paged=True)
        operands = model, cache.layers, jax.tree.map(lambda like: Shaped(like.shape, jnp.int32), _inputs(tokens, cache))
        return lambda model, *rest: whole_step(model, model.hooked_layers(), *rest), operands, (1,)
    if name == "gradient":
        graph, *state = nnx.split(model, nnx.Param, ...)
        return (
            jax.grad(lambda floats, rest, ids: nnx.merge(graph, floats, rest)(ids).logits.var()),
            (*state, prompt),
            (),
        )
    if name == "sampling":
        floats = [Shaped((tokens, size), jnp.float32) for size in (config.vocabulary_size, 9)]

        def unadjusted(logits, *rest):
            return sample(logits, logits, *rest, on_gpu=True, formulas=XLA)

        return unadjusted, (floats[0], floats[0], prompt, floats[1]), (1,)
    if name == "embed":
        return take_rows, (weights[None, "embedding"], prompt), ()
    if name == "tile":
        weight = _abstract_weight(kernels.backend, outline.types[0, "gate"], (1, 256, 2048))
        return partial(_one_tile, kernels), (x.update(shape=(1, tokens, 2048)), weight), ()
    if name in ("attention", "packed_attention"):
        fresh = [Shaped((1, tokens, heads, config.head_size), jnp.float32) for heads in counts]
        firsts = None if name == "attention" else Shaped((1, tokens), jnp.int32)
        operands = *fresh, cache.layers[1].mixer, cache.lengths, cache.lengths, firsts
        return lambda *operands: attention(kernels, *operands[:-1], 0.1, None, operands[-1]), operands, (3,)
    if name == "attention_gradient":
        forward, (*fresh, cache, starts, stops, firsts), _ = operation(partition, outline, "packed_attention", tokens)
        cache = jax.tree.map(lambda like: like.update(shape=(*like.shape[:2], tokens, like.shape[3])), cache)
        return jax.grad(lambda fresh, *rest: forward(*fresh, *rest)[0].var()), (fresh, cache, starts, stops, firsts), ()
    if name == "experts_gradient":
        adapted = _adapted(model, outline).weights()
        stacks = [adapted[1, role] for role in ("gate", "up", "down")]

        def loss(floats, bases, ids):
            x, shares, updates = floats
            return experts(kernels, x, *map(AdaptedWeight, bases, updates), ExpertChoice(ids, shares)).var()

        floats = x, ids.update(dtype=jnp.float32), [stack.update for stack in stacks]
        return jax.grad(loss), (floats, [stack.base for stack in stacks], ids), ()
    function, *operands = {
        "experts": (experts, x, *of("gate", "up", "down"), ExpertChoice(ids, ids.update(dtype=jnp.float32))),
        "product": (matmul, x, of("gate"), ids),
        "qkv": (matmul, x, of("query", "key", "value")),
        "output": (matmul, x.update(shape=(tokens, config.head_count * config.head_size)), of("output")),
        "head": (matmul, x, of("head")),
        "input_gradient": (input_gradient, dy, *of("gate"), ids),
        "weight_gradient": (partial(weight_gradient, expert_count=config.expert_count), x, dy, ids),
    }[name]
    return partial(function, kernels), operands, ()
