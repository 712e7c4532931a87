"""What a step of training needs of devices that need not be present."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from moejax.checkpoints.live import factor_shapes
from moejax.decoder.losses import head_tokens
from moejax.errors import MoejaxError, require_integer
from moejax.inference.plan import devices_and_mesh, split_roles
from moejax.models.family import Outline
from moejax.nn.config import ModelConfig
from moejax.parallel import Splits
from moejax.parallel.rules import data_axis
from moejax.quant import FORMATS
from moejax.roles import Shape, WeightName
from moejax.training.flops import Flops
from moejax.training.parameters import targeted_among
from moejax.training.settings import Training


@dataclass(frozen=True)
class TrainingPlan:
    """Bytes are those of one device."""

    mesh: dict[str, int]
    split: list[str]
    tokens_per_step: int
    trained_parameters: int
    weight_bytes: int  # of the model as it was loaded, which training leaves as it is
    state_bytes: int  # the parameters, their gradients and AdamW's two moments
    activation_bytes: int  # each layer's input
    temporary_bytes: int
    bytes_per_device: int
    available_bytes: int
    fits: bool
    sent_over_expert: int  # in a step
    sent_over_data: int
    bound_tokens_per_second: float  # at the devices' peak rate of arithmetic


class _Parameter(NamedTuple):
    """One parameter's size on a device, in bytes of float32."""

    layer: int | None
    gathered: int  # while its layer runs
    held: int  # between steps
    is_whole: bool  # on every device of the `expert` axis, so that each has only a part of its gradient


def _parameters(
    outline: Outline, splits: Splits, data: int, trained: dict[WeightName, Shape], rank: int
) -> list[_Parameter]:
    found = []
    for name, shape in trained.items():
        share = splits.share(outline.specs[name])
        pairs = [(share, shape)]
        if rank:
            pairs = list(zip(factor_shapes(share, rank).values(), factor_shapes(shape, rank).values(), strict=True))
        for own, whole in pairs:
            size = 4 * math.prod(own)
            found.append(
                _Parameter(name[0], size, size if data_axis(own, data) is None else size // data, own == whole)
            )
    return found


def _temporary_bytes(config: ModelConfig, splits: Splits, tokens: int, parameters: list[_Parameter]) -> int:
    """The greater of a layer's way back and the head's. Either also gathers its parameters."""

    def gathered(layer: int | None) -> int:
        return sum(each.gathered for each in parameters if each.layer == layer and each.gathered > each.held)

    # In bfloat16, for every assignment that could arrive and in tiles that experts half fill: three values as wide as
    # the model, and four as wide as an expert.
    rows = tokens * max(1, config.experts_per_token) + 128 * -(-config.expert_count // splits.devices)
    in_layer = 2 * rows * (3 * config.hidden_size + 4 * (config.expert_width or config.dense_width))
    logits = 4 * head_tokens(config, splits) * config.vocabulary_size // splits.devices
    return max(in_layer + max(map(gathered, range(config.layer_count))), 2 * logits + gathered(None))


def _sent_over_expert(config: ModelConfig, splits: Splits, tokens: int, parameters: list[_Parameter]) -> float:
    """With tokens that choose their experts at random. Every layer runs twice on the way forward, and once back."""
    devices, k = splits.devices, config.experts_per_token
    # A gather of bfloat16 and a sum of float32 each time, and on the way back their transposes.
    of_a_split_block = 3 * (2 + 4) * config.hidden_size
    recurrent = len(config.delta.layers) if config.delta else 0
    attending, dense = config.layer_count - recurrent, config.layer_count - len(config.sparse_layers)
    blocks = attending * splits.heads + recurrent * ("delta_output" in splits.roles) + dense * ("down" in splits.roles)
    each_token: float = (blocks + 1) * of_a_split_block  # the vocabulary takes about as much as one more
    if "key" not in splits.roles:  # the gradients of keys and values are summed
        each_token += attending * 2 * 2 * 4 * config.key_head_count * config.head_size
    if config.delta:  # every device sees all the channels, and sums their gradients
        each_token += recurrent * 4 * 4 * config.delta._channels
    if config.sparse_layers:
        elsewhere = config.expert_count - -(-config.expert_count // devices)
        needs_a_device = 1 - math.comb(elsewhere, k) / math.comb(config.expert_count, k)
        each_token += len(config.sparse_layers) * (5 * 2 * config.hidden_size * needs_a_device + 3 * 8 * k)
    of_gradients = 2 * sum(each.held for each in parameters if each.is_whole)
    return (tokens * each_token + of_gradients) * (devices - 1) / devices


def _sent_over_data(data: int, parameters: list[_Parameter]) -> float:
    """A parameter is gathered for each of its layer's two runs, and its gradient is summed and scattered."""
    return sum((3 if each.held < each.gathered else 2) * each.gathered for each in parameters) * (data - 1) / data


def make_training_plan(
    outline: Outline, devices: str, mesh: Any, sequence_length: int | None, batch: int | None, lora_rank: int
) -> TrainingPlan:
    """For the default targets and optimizer. By default a batch has a row for each row of the mesh."""
    config, (hardware, data, expert) = outline.config, devices_and_mesh(outline, devices, mesh)
    length = min(Training.sequence_length, config.max_positions) if sequence_length is None else sequence_length
    require_integer("for this model, the context", length, 1, config.max_positions)
    settings = Training(lora_rank=lora_rank, batch_size=data if batch is None else batch)
    shapes = {name: spec.shape for name, spec in outline.specs.items()}
    trained = targeted_among(shapes, settings)
    if not lora_rank and any(outline.types[name] in FORMATS for name in trained):
        raise MoejaxError("full training needs float weights, and these are packed; give a rank")

    splits, tokens = outline.splits(hardware.backend, expert), -(-settings.rows_at_once // data) * length
    parameters = _parameters(outline, splits, data, trained, lora_rank)
    weights = sum(outline.weight_bytes(hardware.backend, splits).values())
    state = 4 * sum(each.held for each in parameters)
    activations = (config.layer_count + 2) * 4 * tokens * config._residual_width // expert
    temporaries = _temporary_bytes(config, splits, tokens, parameters)
    total = weights + state + activations + temporaries
    flops = Flops.of(
        config, shapes, dict.fromkeys(trained, lora_rank), [config.experts_per_token] * len(config.sparse_layers)
    )
    each_token = flops.per_token + flops.per_scored_token + flops.per_attended_key * (length + 1) / 2
    return TrainingPlan(
        mesh={"data": data, "expert": expert},
        split=split_roles(outline, splits),
        tokens_per_step=settings.rows_at_once * length,
        trained_parameters=sum(each.held for each in _parameters(outline, Splits(), 1, trained, lora_rank)) // 4,
        weight_bytes=weights,
        state_bytes=state,
        activation_bytes=activations,
        temporary_bytes=temporaries,
        bytes_per_device=total,
        available_bytes=hardware.available_bytes(),
        fits=total <= hardware.available_bytes(),
        sent_over_expert=round(_sent_over_expert(config, splits, tokens, parameters)),
        sent_over_data=round(_sent_over_data(data, parameters)),
        bound_tokens_per_second=data * expert * hardware.teraflops * 1e12 / each_token,
    )
