"""What passed through a model for each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float32, Int, Int32

from moejax.decoder.inputs import is_traced
from moejax.decoder.losses import RouterSums
from moejax.display import data_frame, heat_map, new_figure, over_picture
from moejax.errors import MoejaxError, require_integer
from moejax.jax_settings import numpy_rules
from moejax.kernels import NO_EXPERT
from moejax.media.layout import Gallery
from moejax.media.patches import first_frame
from moejax.nn.batch import MODALITIES
from moejax.nn.config import ModelConfig
from moejax.nn.points import ROUTING, checked_layers

_FILLERS = {"expert_ids": NO_EXPERT, "router_logits": -np.inf}  # where a layer has fewer than others; otherwise 0


def stack_layers(arrays: Sequence[Any], filler: float) -> Any:
    """Layers may differ in their experts, and in how many a token takes."""
    largest, numpy = np.max([array.shape for array in arrays], axis=0), jnp if is_traced(arrays) else np
    gaps = [[(0, gap) for gap in (0, *(largest - array.shape))] for array in arrays]
    return numpy.concatenate(
        [numpy.pad(a[None], to, constant_values=filler) for a, to in zip(arrays, gaps, strict=True)]
    )


@partial(jax.jit, static_argnums=0)
@numpy_rules()
def _router_losses(config: ModelConfig, logits: Mapping[int, Array], ids: Mapping[int, Array], real: Array) -> Any:
    each = (RouterSums.of(config.router, config.expert_count, logits[layer], ids[layer], real) for layer in logits)
    return jax.tree.map(lambda *terms: sum(terms), RouterSums.zeros(config.expert_count), *each).losses()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """`trace[point, layer]` is what a layer went on with, after any edits, and `trace[point]` stacks its layers.

    The arrays are NumPy's, unless the trace is made under `jit` or `grad`.
    Where no expert is chosen, the id is -1 and the weight 0.
    """

    logprobs: Float32[np.ndarray, "*batch tokens"]  # of each token after those before it; 0 for a first one or padding
    modality: Int32[np.ndarray, "*batch tokens"]  # 0 is text, 1 an image, 2 video and 3 sound
    _real: Bool[np.ndarray, "*batch tokens"]
    _recorded: dict[str, dict[int, Any]]  # by point and layer
    _config: ModelConfig = field(metadata={"static": True})
    _gallery: Gallery | None = field(default=None, metadata={"static": True})

    def __repr__(self) -> str:
        tokens = " x ".join(f"{size:,}" for size in self._real.shape)
        return f"<moejax trace of {tokens} tokens: {', '.join(self._recorded) or 'no points'}>"

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        point, layer = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        layers = checked_layers(self._config, point, None if layer is None else [layer])
        if point not in (*self._recorded, *ROUTING):
            raise MoejaxError(f"{point!r} was not recorded; pass record=[{point!r}]")
        for each in layers:
            if each not in self._recorded.get(point, ()):
                raise MoejaxError(f"the modules of layer {each} never reach {point!r}; have them call ctx.tap there")
        found = [self._recorded[point][each] for each in layers]
        return stack_layers(found, _FILLERS.get(point, 0)) if layer is None else found[0]

    def _routing(self, point: str) -> Any:
        if self.layers:
            return self[point]
        return np.zeros((0, *self._real.shape, 0), np.int32 if point == "expert_ids" else np.float32)

    @property
    def layers(self) -> tuple[int, ...]:
        """The sparse ones, which the first axis of the three routing arrays counts."""
        return self._config.sparse_layers

    @cached_property
    def expert_ids(self) -> Int32[np.ndarray, "layers *batch tokens k"]:
        return self._routing("expert_ids")

    @cached_property
    def expert_weights(self) -> Float32[np.ndarray, "layers *batch tokens k"]:
        return self._routing("expert_weights")

    @cached_property
    def router_logits(self) -> Float32[np.ndarray, "layers *batch tokens experts"]:
        return self._routing("router_logits")

    def _losses(self) -> tuple[Array, Array]:
        logits, ids = ({layer: self[point, layer] for layer in self.layers} for point in ROUTING[:2])
        return _router_losses(self._config, logits, ids, self._real)

    @property
    def balance_loss(self) -> Float32[Array, ""]:
        """transformers' auxiliary loss, without padding."""
        return self._losses()[0]

    @property
    def z_loss(self) -> Float32[Array, ""]:
        """The mean square of the logsumexp of the routers' logits, without padding."""
        return self._losses()[1]

    @property
    def loads(self) -> Int[np.ndarray, "layers experts"]:
        """How many tokens chose each expert."""
        experts = self.router_logits.shape[-1]
        if is_traced(self.expert_ids):
            chosen = self.expert_ids.reshape(len(self.layers), -1, 1) == np.arange(experts)[None, None]
            return chosen.sum(axis=1)
        return np.array([np.bincount(ids[ids != NO_EXPERT], minlength=experts) for ids in self.expert_ids])

    def to_pandas(self) -> Any:
        """A row for each layer, token and chosen expert."""
        where = index, *token, rank = np.nonzero(self.expert_ids != NO_EXPERT)
        place = {"layer": np.array(self.layers)[index]} | dict(
            zip(["sequence", "token"][-len(token) :], token, strict=True)
        )
        if self.modality.any():
            place["modality"] = np.array(MODALITIES)[self.modality[token[0]]]
        found = {"rank": rank, "expert": (expert := self.expert_ids[where]), "weight": self.expert_weights[where]}
        return data_frame(place | found | {"logit": self.router_logits[index, *token, expert]})

    def plot(self) -> Any:
        """A matplotlib figure."""
        if not self.layers:
            raise MoejaxError("there is nothing to plot: this model has no experts")
        figure, (loads, weights) = new_figure(2)
        heat_map(loads, self.loads, self.layers, "expert", "Tokens routed")
        heat_map(
            weights, self.expert_weights.max(axis=-1)[:, self._real], self.layers, "token", "Largest routing weight"
        )
        return figure

    def plot_image(self, layer: int | None = None, *, index: int = 0, expert: int | None = None) -> Any:
        """A matplotlib figure of a picture, beside each token's first expert or the weight that it gives to `expert`.

        Args:
            layer: numbered among all layers. The first sparse one unless given.
            index: counts the prompt's images and its videos' pairs of frames, in their order.
        """
        if not self._gallery or not self.layers:
            raise MoejaxError("there is nothing to plot: that needs a prompt with an image or video, and experts")
        vision, spans = self._gallery.config, self._gallery.spans
        require_integer(f"with {len(spans)} pictures, the index", index, 0, len(spans) - 1)
        layer, (start, stop, piece) = self.layers[0] if layer is None else layer, spans[index]
        ids, weights = (self[point, layer][start:stop] for point in ROUTING[1:])
        if expert is None:
            values, label = ids[np.arange(len(ids)), weights.argmax(axis=1)], f"First expert in layer {layer}"
        else:
            require_integer(f"in layer {layer}, the expert", expert, 0, self._config._experts_in(layer) - 1)
            values, label = (weights * (ids == expert)).sum(axis=1), f"Weight of expert {expert} in layer {layer}"
        picture = first_frame(vision, piece.values, piece.grid or (0, 0))
        return over_picture(picture, values.reshape(len(picture) // vision.token_side, -1), label)
