"""What passed through a model for each token."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float32, Int, Int32, Shaped

from moejax.decoder.inputs import is_traced
from moejax.decoder.losses import RouterSums
from moejax.display import explorers, plots
from moejax.display.markup import View
from moejax.errors import MoejaxError, require_integer
from moejax.jax_settings import numpy_rules
from moejax.kernels import NO_EXPERT
from moejax.media.layout import Gallery
from moejax.media.patches import first_frame
from moejax.nn.batch import MODALITIES
from moejax.nn.config import ModelConfig
from moejax.nn.points import ROUTING, checked_layers
from moejax.text import Tokenizer

LoadTokenizer = Callable[[], Tokenizer] | None
Layers = int | Iterable[int] | None
_FILLERS = {"expert_ids": NO_EXPERT, "router_logits": -np.inf}  # where a layer has fewer than others; otherwise 0


def stack_layers(arrays: Sequence[Any], filler: float) -> Any:
    """Stacks the arrays with padding, since layers may differ in their experts and in how many a token takes."""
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


@dataclass(frozen=True)
class Spelling:
    """Holds the tokenizer. All instances are equal, so that `jax.tree.map` can take two models' traces together."""

    load_tokenizer: LoadTokenizer = field(default=None, compare=False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What a model computed for each token.

    `trace[point, layer]` is a recorded activation, after any edits, and `trace[point]` stacks the recorded layers. The
    arrays are NumPy's, except under `jit` or `grad`.

    Attributes:
        ids: The token ids.
        mask: False on padding.
        modality: 0 for text, 1 for an image, 2 for video and 3 for sound.
    """

    ids: Int32[np.ndarray, "*batch tokens"]
    mask: Bool[np.ndarray, "*batch tokens"]
    modality: Int32[np.ndarray, "*batch tokens"]
    _logprobs: Float32[np.ndarray, "*batch tokens"] | None  # None unless all the layers ran
    _recorded: dict[str, dict[int, Any]]  # by point and layer; None where the modules never reached it
    _config: ModelConfig = field(metadata={"static": True})
    _gallery: Gallery | None = field(default=None, metadata={"static": True})
    _spelling: Spelling = field(default=Spelling(), metadata={"static": True})

    def __repr__(self) -> str:
        tokens = " x ".join(f"{size:,}" for size in self.mask.shape)
        return f"<moejax trace of {tokens} tokens: {', '.join(self._recorded) or 'no points'}>"

    def _repr_html_(self) -> str | None:
        routes = all(array is not None for point in ROUTING[1:] for array in self._recorded.get(point, {}).values())
        return self.show().html if self.layers and routes and not is_traced(self) and self.mask.any() else None

    def __getstate__(self) -> dict[str, Any]:
        """A copy takes the tokens' text along, in place of the tokenizer."""
        state = vars(self) | {"_spelling": Spelling()}
        with suppress(MoejaxError):
            state["tokens"] = self.tokens
        return state

    def _layers_of(self, point: str, chosen: Any = None) -> tuple[int, ...]:
        """Checks the `chosen` layers, which by default are all those in which the point was recorded."""
        recorded = self._recorded.get(point, {}) if isinstance(point, str) else {}
        layers = checked_layers(self._config, point, (sorted(recorded) or None) if chosen is None else chosen)
        if not layers:
            raise MoejaxError("no layer is chosen")
        for layer in layers:
            if layer not in recorded:
                where, advice = (f" in layer {layer}", {point: [layer]}) if recorded else ("", [point])
                raise MoejaxError(f"{point!r} was not recorded{where}; pass record={advice}")
            if recorded[layer] is None:
                raise MoejaxError(f"the modules of layer {layer} never reach {point!r}; have them call ctx.tap there")
        return layers

    def _stacked(self, point: str, layers: Any = None) -> Any:
        found = [self._recorded[point][layer] for layer in self._layers_of(point, layers)]
        return stack_layers(found, _FILLERS.get(point, 0))

    def __getitem__(self, key: str | tuple[str, int]) -> Any:
        point, layer = key if isinstance(key, tuple) and len(key) == 2 else (key, None)
        if layer is None:
            return self._stacked(point)
        (layer,) = self._layers_of(point, [layer])
        return self._recorded[point][layer]

    def _routing(self, point: str) -> Any:
        if self.layers:
            return self[point]
        return np.zeros((0, *self.mask.shape, 0), np.int32 if point == "expert_ids" else np.float32)

    @property
    def layers(self) -> tuple[int, ...]:
        """The sparse layers that ran. They are the first axis of the routing arrays."""
        return tuple(sorted(self._recorded.get("expert_ids", ())))

    @property
    def logprobs(self) -> Float32[np.ndarray, "*batch tokens"]:
        """Each token's log-probability given those before it. It is 0 for a first token and for padding."""
        if self._logprobs is None:
            last = {"residual": [self._config.layer_count]}
            raise MoejaxError(f"this trace stopped before the last layer, so it has no logprobs; record {last} too")
        return self._logprobs

    @cached_property
    def tokens(self) -> list[Any]:
        """Each token's text. Padding has none, and nor has a token that only begins a character."""
        if (load_tokenizer := self._spelling.load_tokenizer) is None or is_traced((self.ids, self.mask)):
            raise MoejaxError("the tokens' text needs a model with a tokenizer, and a trace from outside jit")
        texts = np.full(self.ids.shape, "", object)
        for row, ids, real in zip(*map(np.atleast_2d, (texts, self.ids, self.mask)), strict=True):
            row[real] = load_tokenizer()._texts(ids[real].tolist())
        return list(texts.tolist())

    @property
    def _labels(self) -> Shaped[np.ndarray, "*batch tokens"]:
        """Without a tokenizer, tokens go by their ids."""
        with suppress(MoejaxError):
            return np.array(self.tokens, object)
        return np.asarray(self.ids).astype(str).astype(object)

    @cached_property
    def expert_ids(self) -> Int32[np.ndarray, "layers *batch tokens k"]:
        """The chosen experts, as [layers, tokens, k]. An empty place has -1."""
        return self._routing("expert_ids")

    @cached_property
    def expert_weights(self) -> Float32[np.ndarray, "layers *batch tokens k"]:
        """Their weights. An empty place has 0."""
        return self._routing("expert_weights")

    @cached_property
    def router_logits(self) -> Float32[np.ndarray, "layers *batch tokens experts"]:
        """The routers' logits, as [layers, tokens, experts]."""
        return self._routing("router_logits")

    def _losses(self) -> tuple[Array, Array]:
        logits, ids = ({layer: self[point, layer] for layer in self.layers} for point in ROUTING[:2])
        return _router_losses(self._config, logits, ids, self.mask)

    @property
    def balance_loss(self) -> Float32[Array, ""]:
        """The auxiliary loss of transformers."""
        return self._losses()[0]

    @property
    def z_loss(self) -> Float32[Array, ""]:
        """The mean square of the logsumexp of the routers' logits."""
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
        """Returns a row for each layer, token and chosen expert."""
        where = index, *token, rank = np.nonzero(self.expert_ids != NO_EXPERT)
        axes = dict(zip(["sequence", "token"][-len(token) :], token, strict=True))
        place = {"layer": np.array(self.layers)[index]} | axes | {"text": self._labels[*token]}
        if self.modality.any():
            place["modality"] = np.array(MODALITIES)[self.modality[*token]]
        found = {"rank": rank, "expert": (expert := self.expert_ids[where]), "weight": self.expert_weights[where]}
        return plots.data_frame(place | found | {"logit": self.router_logits[index, *token, expert]})

    # Pictures. `layers` are numbered among all layers, and unless given are all that were recorded.

    def _chosen(self, sequence: int | None, max_tokens: int | None = None) -> tuple[np.ndarray, str]:
        """Which of [batch, tokens] are the first real ones of a sequence, or of all; and a note if there are more."""
        real = np.atleast_2d(self.mask)
        if sequence is not None:
            require_integer("the sequence", sequence, 0, len(real) - 1)
            real = real & (np.arange(len(real)) == sequence)[:, None]
        if not real.any():
            raise MoejaxError("there is nothing to show but padding")
        if max_tokens is not None:
            require_integer("max_tokens", max_tokens, 1, 1 << 16)
        if max_tokens is None or real.sum() <= max_tokens:
            return real, ""
        first = real & (real.cumsum().reshape(real.shape) <= max_tokens)
        return first, f"These are the first {max_tokens:,} of {real.sum():,} tokens."

    def _texts(self, chosen: np.ndarray) -> list[list[str]]:
        rows = zip(np.atleast_2d(self._labels), chosen, strict=True)
        return [labels[own].tolist() for labels, own in rows if own.any()]

    def _heaviest_first(self, layers: Any, chosen: np.ndarray) -> tuple[tuple[int, ...], np.ndarray, np.ndarray]:
        """The layers, and the chosen tokens' experts and weights, as [layers, tokens, k]."""
        if not self.layers:
            raise MoejaxError("there is nothing to plot: this model has no experts, or none of them ran")
        layers = self._layers_of("expert_ids", layers)
        ids, weights = (
            self._stacked(p, layers).reshape(len(layers), *chosen.shape, -1)[:, chosen] for p in ROUTING[1:]
        )
        order = np.argsort(np.where(ids == NO_EXPERT, np.inf, -weights), kind="stable")
        return layers, np.take_along_axis(ids, order, -1), np.take_along_axis(weights, order, -1)

    def _patterns(self, layer: int, chosen: np.ndarray) -> Float32[np.ndarray, "queries heads keys"]:
        patterns = self["attention", layer]
        return patterns.reshape(*chosen.shape, *patterns.shape[-2:])[chosen][..., chosen.any(axis=0)]

    def show(self, layers: Layers = None, *, sequence: int | None = None, max_tokens: int = 512) -> View:
        """Returns a `View` of the text, coloured by each token's heaviest expert."""
        chosen, note = self._chosen(sequence, max_tokens)
        return explorers.routing(self._texts(chosen), *self._heaviest_first(layers, chosen), note)

    def show_attention(self, layers: Layers = None, *, sequence: int = 0, max_tokens: int = 128) -> View:
        """Returns a `View` of every head's pattern. It needs `attention` to be recorded."""
        (chosen, note), layers = self._chosen(sequence, max_tokens), self._layers_of("attention", layers)
        return explorers.attention(self._texts(chosen)[0], layers, [self._patterns(at, chosen) for at in layers], note)

    def plot(self, ax: Any = None, *, layers: Layers = None, sequence: int = 0) -> Any:
        """Draws each token's heaviest expert in each layer. Like every plot, it returns a matplotlib figure."""
        chosen, _ = self._chosen(sequence)
        layers, ids, _ = self._heaviest_first(layers, chosen)
        return plots.first_experts(ax, ids[..., 0], layers, self._texts(chosen)[0])

    def plot_attention(self, layer: int, head: int | None = None, *, ax: Any = None, sequence: int = 0) -> Any:
        """Draws one head's pattern, or the mean of all."""
        chosen, _ = self._chosen(sequence)
        patterns = self._patterns(layer, chosen)
        if head is None:
            pattern, title = patterns.mean(axis=1), f"Layer {layer}, mean of all heads"
        else:
            require_integer("the head", head, 0, patterns.shape[1] - 1)
            pattern, title = patterns[:, head], f"Layer {layer}, head {head}"
        return plots.attention_pattern(ax, pattern, self._texts(chosen)[0], title)

    def plot_image(self, layer: int | None = None, *, index: int = 0, expert: int | None = None, ax: Any = None) -> Any:
        """Draws an image beside each token's first expert, or beside the weight that it gives to `expert`.

        `index` counts the prompt's images, and its videos' pairs of frames.
        """
        if not self._gallery or not self.layers:
            raise MoejaxError("there is nothing to plot: that needs a prompt with an image or video, and experts")
        vision, spans = self._gallery.config, self._gallery.spans
        require_integer(f"with {len(spans)} pictures, the index", index, 0, len(spans) - 1)
        layer, (start, stop, piece) = self.layers[0] if layer is None else layer, spans[index]
        ids, weights = (self[point, layer].reshape(self.ids.size, -1)[start:stop] for point in ROUTING[1:])
        if expert is None:
            values, label = ids[np.arange(len(ids)), weights.argmax(axis=1)], f"First expert in layer {layer}"
        else:
            require_integer(f"in layer {layer}, the expert", expert, 0, self._config._experts_in(layer) - 1)
            values, label = (weights * (ids == expert)).sum(axis=1), f"Weight of expert {expert} in layer {layer}"
        picture = first_frame(vision, piece.values, piece.grid or (0, 0))
        return plots.over_picture(ax, picture, values.reshape(len(picture) // vision.token_side, -1), label)
