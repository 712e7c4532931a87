"""The places in a layer where users may read or change what passes."""

from collections.abc import Iterable, Mapping
from typing import Any

from moejax.errors import MoejaxError, require_integer, require_known
from moejax.nn.config import ModelConfig

ROUTING = ("router_logits", "expert_ids", "expert_weights")
IN_EXPERTS = ("expert_hidden", "expert_outputs")
IN_ATTENTION = ("queries", "keys", "values", "attention")
BY_CHOICE = (*ROUTING[1:], *IN_EXPERTS)
POINTS = (
    "residual", "mixer_in", *IN_ATTENTION, "heads", "mixer_out", "mlp_in", *ROUTING, *IN_EXPERTS, "shared_out",
    "mlp_out",
)  # fmt: skip
# Blocks also tap "mixer_hidden" and "dense_hidden", the inputs of their last matrices, for calibration alone.
INPUT_OF = "input_of:"  # and then some roles, for the same purpose
RECURRENT_INPUTS = "recurrent_inputs"  # no point, but recorded like one while drafts are checked
Places = tuple[tuple[str, int], ...]  # (point, layer), in the order of `POINTS` and then of the layers


def noted_inputs(activations: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    """The inputs that `Context._note_input` recorded, by the roles of the matrices that take them."""
    noted = (key for key in activations if key.startswith(INPUT_OF))
    return {tuple(key.removeprefix(INPUT_OF).split()): activations[key] for key in noted}


def layers_with(config: ModelConfig, point: str) -> tuple[int, ...]:
    """The layers that have this point. One past the last layer, `residual` is the input of the final norm."""
    if point in (*ROUTING, *IN_EXPERTS):
        return config.sparse_layers
    if point == "shared_out":
        return config.sparse_layers if config.shared_width else ()
    lacking = config.recurrent_layers if point in IN_ATTENTION else ()
    return tuple(layer for layer in range(config.layer_count + (point == "residual")) if layer not in lacking)


def width_of(config: ModelConfig, point: str, length: int) -> int:
    """How many numbers a token has there, at most, in a row of this length."""
    k, head = config.experts_per_token, config.head_size
    widths = {"queries": config.head_count * head, "attention": config.head_count * length}
    widths["heads"] = max(widths["queries"], config.delta._value_width if config.delta else 0)
    widths |= dict.fromkeys(("keys", "values"), config.key_head_count * head) | {"residual": config._residual_width}
    if latents := config.latents:
        widths |= {"keys": config._rotary_size, "values": latents.size, "heads": config.head_count * latents.value_size}
    widths |= {"router_logits": config.expert_count, "expert_ids": k, "expert_weights": k}
    widths |= {"expert_hidden": k * config.expert_width, "expert_outputs": k * config.hidden_size}
    return widths.get(point, config.hidden_size)


def checked_layers(config: ModelConfig, point: Any, layers: Any = None) -> tuple[int, ...]:
    """Checks one layer or several, and sorts them. None stands for every layer that has the point."""
    require_known("the point", point, POINTS)
    having = layers_with(config, point)
    if layers is None:
        if not having:
            raise MoejaxError(f"no layer of this model has the point {point!r}")
        return having
    layers = layers.tolist() if hasattr(layers, "tolist") else layers
    named = list(layers) if isinstance(layers, Iterable) else [layers]
    for layer in named:
        require_integer(f"for the point {point!r}, a layer", layer, 0, config.layer_count - (point != "residual"))
        if layer not in having:
            raise MoejaxError(f"layer {layer} has no point {point!r}")
    return tuple(sorted(set(map(int, named))))


def named_places(config: ModelConfig, record: Any) -> Places:
    """Reads `record`, which is a point, a list of points, or a dict from points to their layers."""
    if isinstance(record, Mapping):
        asked = list(record.items())
    elif isinstance(record, Iterable) and not isinstance(record, str):
        asked = [(point, None) for point in record]
    else:
        asked = [(record, None)]
    return in_order((point, layer) for point, layers in asked for layer in checked_layers(config, point, layers))


def in_order(places: Iterable[tuple[str, int]]) -> Places:
    return tuple(sorted(set(places), key=lambda place: (POINTS.index(place[0]), place[1])))


def with_routing(config: ModelConfig, places: Places, depth: int | None = None) -> Places:
    """Every trace has the routing of all the layers that ran."""
    layers = [layer for layer in config.sparse_layers if depth is None or layer < depth]
    return in_order([*places, *((point, layer) for point in ROUTING for layer in layers)])


def depth_of(places: Places) -> int:
    """How many layers must run. A layer's `residual` is what the one before it gives."""
    return max(1, *(layer + (point != "residual") for point, layer in places))
