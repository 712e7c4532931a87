"""A model together with its tokenizer and the way it is to be run."""

import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, Union, cast, overload

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Float32, Int

from moejax.analysis.stats import lowest_in_each_layer
from moejax.api import saving, tracing
from moejax.api.drafts import drafter_for
from moejax.api.model_loader import ModelLoader
from moejax.api.offloading import offloaded_apart_from
from moejax.api.prompts import Points, Prompt, Reader, make_request, settings_for_each
from moejax.checkpoints import Checkpoint
from moejax.checkpoints.draft.head import DraftHead
from moejax.checkpoints.encoder_files import EncoderFiles
from moejax.checkpoints.live import (
    decoded_tensors,
    live_adapter,
    live_tensors,
    tensor_types,
    with_adapter,
)
from moejax.compress.on_load import outline_after_merging, read_weight
from moejax.compress.pruning import descent, kept_experts, pruned_model
from moejax.compress.replacing import replaced
from moejax.data.records import Data
from moejax.data.tokens import Tokenizing
from moejax.decoder import Decoder, Routing
from moejax.decoder.building import custom_modules, rebuilt, swapped
from moejax.decoder.describing import experts_in_use
from moejax.decoder.edits import Edit
from moejax.decoder.routing import expert_table
from moejax.errors import CheckpointError, MoejaxError, counted, require_integer
from moejax.inference import full_pass
from moejax.inference.generation import DEFAULT_SLOTS, Generation, Session, samples_of
from moejax.inference.reply import Completion, Request
from moejax.inference.runner import Runner
from moejax.inference.trace import Trace, stack_layers
from moejax.media.encoders import Encoders
from moejax.media.layout import Inputs
from moejax.media.preparing import with_float_pixels
from moejax.models.family import family_of
from moejax.nn.cache import Cache
from moejax.nn.config import ModelConfig
from moejax.nn.points import named_places, with_routing
from moejax.paths import local_path
from moejax.quant import AdaptedWeight
from moejax.text import Message, Tokenizer
from moejax.training.data import Reading
from moejax.training.history import History
from moejax.training.own_loop import Tokens, tokens_for_a_loop
from moejax.training.parameters import matched_adapter

Ids = Int[ArrayLike, "*batch tokens"] | Sequence[Any] | str | Inputs
Segments = Int[ArrayLike, "*batch tokens"] | Sequence[Any] | None
Pairs = Iterable[tuple[int, int]]  # (layer, expert)
Draft = Union[str, "LanguageModel", None]
_MOST_SAMPLES = 1 << 16
_ANY_TEXT = "The quick brown fox jumps over the lazy dog."


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal to one that holds the very same objects, which need no hash."""

    objects: list[Any]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and all(map(operator.is_, self.objects, other.objects))

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.objects)))


@dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """Made by `moejax.load` or `moejax.init`. It is a pytree: pass it to `jax.jit`, and never close over it."""

    model: Decoder
    context: int | None = None
    _load_tokenizer: Callable[[], Tokenizer] | None = None
    _end_ids: Set[int] = frozenset()
    _sampling: Mapping[str, Any] = field(default_factory=dict)
    _draft: DraftHead | None = None
    _has_speech: bool = False
    _metadata: Mapping[str, Any] = field(default_factory=dict)
    _files: frozenset[Path] = frozenset()
    _prunings: tuple[list[np.ndarray], ...] = ()  # for each model that this was pruned from, which experts are left
    history: History | None = None  # of the training that made it
    _encoders: Encoders = None  # type: ignore[assignment]
    _has_balanced_biases: bool = False  # which training has moved, beside its adapter

    def __post_init__(self) -> None:
        if self._encoders is None:
            object.__setattr__(self, "_encoders", Encoders(EncoderFiles(), None, self.model.runtime))

    def __repr__(self) -> str:
        config, routing = self.config, self.model.routing
        facts = [f"{config.layer_count} layers"]
        if config.sparse_layers:
            facts.append(f"{experts_in_use(self.model)} experts")
        if routing.steering is not None or routing.replay is not None:
            facts.append("steered")
        if self.model.edits:
            facts.append("edited")
        if modules := custom_modules(self.model):
            facts.append(f"with {counted(len(modules), 'custom module')}")
        if any(isinstance(weight, AdaptedWeight) for weight in self.model.weights().values()):
            facts.append("with an adapter")
        return f"<moejax {config.family}: {', '.join(facts)}, on {self.model.runtime.kernels.backend}>"

    def _repr_html_(self) -> str:
        return self.model._repr_html_()

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def mesh(self) -> Mesh | None:
        """None if the model is on one device."""
        return ModelLoader.of(self.model).mesh

    @property
    def tokenizer(self) -> Tokenizer:
        if self._load_tokenizer is None:
            raise MoejaxError("this checkpoint has no tokenizer, so it takes and gives only token ids")
        return self._load_tokenizer()

    @property
    def types(self) -> dict[str, str]:
        """Of every tensor: by GGUF's names, and for custom parameters by their paths."""
        return tensor_types(self.model)

    @property
    def kernels(self) -> dict[str, str]:
        """What has run each operation so far."""
        return self.model.runtime.kernels.used

    @property
    def expert_paths(self) -> list[str]:
        """For each layer's feed-forward part: "fused", or "unfused" and why."""
        return [layer.expert_path for layer in self.model.hooked_layers()]

    def _runner(self) -> Runner:
        return Runner(self.model, self.context)

    def _session(self, keep: bool = False, draft: Draft = "auto") -> Session:
        try:
            tokenizer = self._load_tokenizer() if self._load_tokenizer else None
        except CheckpointError as error:
            if not self._end_ids:  # only the tokenizer knows where a reply ends
                raise
            tokenizer = None
            warnings.warn(f"the reply will have ids but no text: {error}", stacklevel=3)
        if isinstance(draft, LanguageModel):
            require_same_tokens(self, draft, "draft model")
        drafter = drafter_for(draft._runner() if isinstance(draft, LanguageModel) else draft, self.model, self._draft)
        end_ids = self._end_ids | (tokenizer.end_ids if tokenizer else set())
        return Session(self._runner(), tokenizer, end_ids, keep, drafter)

    def _reader(self, runner: Runner | None = None) -> Reader:
        return Reader(runner or self._runner(), lambda: self.tokenizer, self._encoders, self._sampling, self._metadata)

    def _tokenizing(self) -> Tokenizing:
        return Tokenizing(lambda: self.tokenizer, self.config.vocabulary_size)

    @property
    def _longest(self) -> int:
        return self.context or self.config.max_positions

    def _request(self, session: Session, prompt: Prompt, **settings: Any) -> Request:
        return make_request(self._reader(session.runner), prompt, **settings)

    def route(
        self,
        experts_per_token: int | Mapping[int, int] | Sequence[int] | None = None,
        *,
        top_p: float | None = None,
        bias: Mapping[tuple[int, int], float] | Float[ArrayLike, "*layers experts"] | None = None,
        mask: Pairs | None = None,
        zero: Pairs | None = None,
        replay: Trace | Int[ArrayLike, "layers *batch tokens k"] | None = None,
    ) -> "LanguageModel":
        """A view on the same weights that routes differently. Calls compose.

        Args:
            experts_per_token: for all layers, for some as {layer: count}, or for each sparse layer in turn.
            top_p: of a token's experts, keep the fewest that carry this share of their weight.
            bias: added to the router's logits.
            mask: (layer, expert) pairs that are never chosen.
            zero: pairs that are chosen as before, but add nothing.
            replay: the token at each position takes the recorded experts, with weights from the live router.
        """
        steering = {"top_p": top_p, "bias": bias, "mask": mask, "zero": zero}
        routing = self.model.routing.changed(self.config, experts_per_token, replay, **steering)
        return replace(self, model=self.model.with_routing(routing))

    def edit(
        self,
        point: str,
        fn: Callable[..., Any],
        layers: int | Iterable[int] | None = None,
        state: Any = None,
        seed: int = 0,
    ) -> "LanguageModel":
        """A view in which layers go on with `fn(x, at)` in place of the activation `x` at a point.

        Edits run in the order in which they were added, after `route`.

        Args:
            fn: pure. The arrays of a `jax.tree_util.Partial` or an NNX module are data: new values compile nothing.
            layers: numbered among all layers. None is each that has the point.
            state: first values. `fn(x, at, state)` then takes a token at a time, and returns `(x, state)`.
            seed: of the random keys that `fn` finds in `at.key`.
        """
        require_integer("seed", seed, 0, 2**64 - 1)
        own_seed = int(np.random.SeedSequence([seed, len(self.model.edits)]).generate_state(1)[0])  # for each edit
        edit = self.model.runtime.partition.replicate(Edit.of(self.config, point, fn, layers, state, own_seed))
        return replace(self, model=self.model.with_edits((*self.model.edits, edit)))

    def swap(self, pattern: str, make: Callable[[Any], nnx.Module]) -> "LanguageModel":
        """A model in which each module whose dotted path matches a regular expression is `make(old)`.

        Paths are transformers', such as layers.3.self_attn.q_proj, layers.3.mlp and layers.3.mlp.gate. A stock module
        keeps its tensors' names wherever in its layer it is held. New parameters go by their paths.
        """
        return replace(self, model=swapped(self.model, pattern, make))

    def unedited(self) -> "LanguageModel":
        """The same weights, without the edits and routing that no file can hold."""
        count = self.model.routing.experts_per_token
        routing = Routing(count if isinstance(count, int) else None)
        return replace(self, model=self.model.with_edits(()).with_routing(routing))

    def tensors(self, match: str = "") -> dict[str, Float32[Array, "..."]]:
        """Decoded copies of those in whose names a regular expression is found. An adapter's are apart."""
        return decoded_tensors(self.model, match)

    def replace(
        self,
        tensors: Mapping[str, Float[ArrayLike, "..."] | None],
        quantize: str | None = None,
        experts_per_token: int | None = None,
    ) -> "LanguageModel":
        """A model with these tensors, less those given as None, that shares the rest. Its config follows the shapes.

        Args:
            quantize: a type, such as "Q4_K", for the new matrices. Unless given they stay floats.
            experts_per_token: the new config's, which a model needs when it first gains experts.
        """
        model = replaced(self.model, tensors, quantize, experts_per_token)
        same_experts = model.config.experts_by_layer == self.config.experts_by_layer
        return replace(self, model=model, _prunings=self._prunings if same_experts else ())

    def prune(self, experts: Pairs | float, *, seed: int = 0) -> "LanguageModel":
        """A model without these (layer, expert) pairs, or without this fraction of each layer's, drawn at random.

        The other experts keep their order and their packed bytes, and are numbered from 0 again.
        """
        config = self._config_in_use()
        if not config.sparse_layers:
            raise MoejaxError("there is nothing to prune: this model has no experts")
        if isinstance(experts, Real):
            require_integer("seed", seed, 0, 2**32 - 1)
            draw = np.random.RandomState(seed).random
            lots = stack_layers([draw(count) for count in config.experts_by_layer if count], np.nan)
            experts = lowest_in_each_layer(lots, config.sparse_layers, float(experts))
        kept = kept_experts(config, expert_table(config, "prune", experts))
        model = pruned_model(self.model, config.experts_per_token, kept)
        return replace(self, model=model, _prunings=descent(config, self._prunings, kept))

    def lora(self, rank: int = 8, alpha: float = 8, match: str = "attn_|_exps", seed: int = 0) -> "LanguageModel":
        """A model in which each matching matrix has NAME.lora_a and a zero NAME.lora_b, unless it had them already."""
        return replace(self, model=with_adapter(self.model, matched_adapter(self.model, match, rank, alpha, seed)))

    def merge_adapter(self, quantize: str | None = None) -> "LanguageModel":
        """A model with the adapter added into its weights, which become float32 or are packed with a preset."""
        now = self._described(self.config)
        if not now.adapter:
            raise MoejaxError("this model has no adapter to merge")
        outline = outline_after_merging(now, quantize)
        read = partial(read_weight, now.merged(), outline)
        kept = offloaded_apart_from(self.model, now.adapter)
        runtime, weights = ModelLoader.of(self.model).read(outline, read, "the merged model", kept)
        return replace(self, model=rebuilt(self.model, runtime, weights), _has_balanced_biases=False)

    @property
    def _is_all_in_its_adapter(self) -> bool:
        """Whether an adapter's file would keep everything that LoRA trains."""
        is_stock = not custom_modules(self.model) and family_of(self.config)._is_built_in
        return is_stock and not self._has_balanced_biases and not cast(EncoderFiles, self._encoders.source).adapted

    def save_adapter(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """As llama.cpp's GGUF LoRA, or with `format="peft"` as a new folder. In a job, every process calls this."""
        if self._has_balanced_biases:
            raise MoejaxError("an adapter's file cannot hold the routers' biases, which training has moved; use `save`")
        saving.save_adapter(self.model, self._checkpoint(), local_path(path), format)

    def prepare(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        enable_thinking: bool | None = None,
        template: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        max_pixels: int | None = None,
        fps: float | None = None,
    ) -> Inputs:
        """A chat's token ids, with its images, videos and sounds decoded, for `logits`, `trace` or `generate`.

        Args:
            enable_thinking: unless given, the chat template decides.
            template: any further variables for the chat template.
            add_generation_prompt: unless given, it is added if the last message is not the assistant's.
            continue_final_message: leaves the last message open, for the model to go on with.
            max_pixels: the most in an image, or in a frame. Unless given, 2,048 tokens' worth, or 768 for a frame.
            fps: how many frames are taken from each second of a video. Unless given, the checkpoint's, which is 2.
        """
        inputs = self._reader().inputs(
            messages,
            tools=tools,
            enable_thinking=enable_thinking,
            template=template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            max_pixels=max_pixels,
            fps=fps,
        )
        return with_float_pixels(self._encoders, inputs)

    def batch(self, records: Data, sequence_length: int | None = None) -> Tokens:
        """The `ids`, `segments` and `scored` tokens that `finetune` would make of these, for a loop of your own.

        Each sequence has a row, in order. With a `sequence_length`, texts are cut to it, and short records share rows.
        """
        return tokens_for_a_loop(records, Reading(self._tokenizing(), self._longest - 1), sequence_length)

    def logits(self, ids: Ids, segments: Segments = None) -> Float32[Array, "*batch tokens vocabulary"]:
        """A str is raw text, and dicts are messages. A list of texts or of chats is padded on the right.

        In `segments`, 0 is padding, and a new number a new sequence.
        """
        reader = self._reader()
        return full_pass.logits(reader.runner, *tracing.rows_given(reader, ids, segments))

    def trace(self, ids: Ids, record: Points = (), segments: Segments = None) -> Trace:
        """Each token's log-probability and routing, and its activations at the points named in `record`.

        Args:
            record: points, which are kept in every layer, or a dict such as {"residual": [12]}.
        """
        reader, places = self._reader(), with_routing(self.config, named_places(self.config, record))
        return full_pass.trace(reader.runner, *tracing.rows_given(reader, ids, segments), places, self._load_tokenizer)

    def traces(
        self,
        data: Data,
        record: Points = (),
        *,
        context: int | None = None,
        chunks: int | None = None,
        batch_size: int = 4,
    ) -> Iterator[Trace]:
        """A trace for each batch of a corpus, which is read as it is needed. Layers past those in `record` do not run.

        Args:
            context: tokens in a chunk. Unless given, it is 512 for texts, and each chat is one chunk.
            chunks: use only the first so many.
        """
        rows = tracing.sequences_of(reader := self._reader(), data, context, chunks)
        return tracing.traces(reader, rows, record, batch_size, self._load_tokenizer)

    def unembed(self, residual: Float[ArrayLike, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        """Logits, through the final norm, the head and the family's scale."""
        return full_pass.unembed(self._runner(), residual)

    def cache(self, batch: int, length: int) -> Cache:
        """An empty one for `lm.model`, with room for `batch` sequences of `length` tokens."""
        return self.model.new_cache(length, batch)

    def _config_in_use(self) -> ModelConfig:
        count = self.model.routing.experts_per_token
        return replace(self.config, experts_per_token=count) if isinstance(count, int) else self.config

    def _checkpoint(self) -> Checkpoint:
        """For writing, which must lose nothing in silence."""
        if self.model.edits or not self.model.routing.is_one_count:
            lost = "edits" if self.model.edits else "routing other than one number of experts per token"
            raise MoejaxError(f"a file cannot hold this view's {lost}; `unedited()` gives its weights alone")
        return self._described(self._config_in_use())

    def _described(self, config: ModelConfig) -> Checkpoint:
        return Checkpoint(
            Path("the model"),
            config,
            live_tensors(self.model),
            frozenset(self._end_ids),
            self._load_tokenizer,
            metadata=self._metadata,
            read_from=self._files,
            adapter=live_adapter(self.model),
            encoders=cast(EncoderFiles, self._encoders.source),
            sampling=self._sampling,
            draft=self._draft,
            custom_modules=custom_modules(self.model),
        )

    def save(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        dtype: DTypeLike | None = None,
        allow_requantize: bool = False,
        encoders: bool = True,
        draft: bool = True,
        speech: bool = True,
    ) -> None:
        """To a .gguf file or a new folder. In a job, every process calls this.

        Args:
            format: "gguf", which a path ending in .gguf implies; "orbax", the default for any other; or "safetensors".
                The first two keep the weights' types, and only Orbax keeps an adapter apart from them.
            dtype: of safetensors, which are decoded; bfloat16 unless given.
            allow_requantize: lets GGUF round an adapter into packed weights, and make Q8_0 of types that it lacks.
            encoders: false leaves out the vision and audio encoders.
            speech: false leaves out a speech decoder, which no file of ours can hold.
            draft: false leaves out the draft head.
        """
        if speech and self._has_speech:
            raise CheckpointError(
                "the model's speech decoder cannot be written; `save(..., speech=False)` leaves it out"
            )
        saving.save(
            self.model,
            self._checkpoint(),
            local_path(path),
            format,
            dtype,
            allow_requantize,
            encoders=encoders,
            draft=draft,
        )

    def generate(self, prompt: Prompt, *, draft: Draft = "auto", **settings: Any) -> Completion:
        """A str is raw text, ints are token ids, and dicts are chat messages; or it is what `prepare` made.

        Settings: max_tokens, min_tokens, ignore_eos, ignore_unsupported, stop, experts_per_token, record, schema,
        regex, logit_bias, temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty and
        seed; and for messages, those of `prepare`. What is not given is the checkpoint's. A last message from the
        assistant is continued.

        Args:
            draft: where speculative decoding gets its guesses: "lookup" in the text, the checkpoint's "head", another
                model, or None. "auto" looks them up, where that pays and cannot change the reply.
        """
        session = self._session(draft=draft)
        return session.stream(self._request(session, prompt, **settings)).finish()

    def stream(self, prompt: Prompt, *, draft: Draft = "auto", **settings: Any) -> Generation:
        """Like `generate`, but an iterator over pieces of text; its `finish()` gives the whole result."""
        _, session = self.tokenizer, self._session(draft=draft)  # without a tokenizer there is nothing to yield
        return session.stream(self._request(session, prompt, **settings))

    @overload
    def generate_batch(self, prompts: Sequence[Prompt], *, n: None = None, **settings: Any) -> list[Completion]: ...

    @overload
    def generate_batch(self, prompts: Sequence[Prompt], *, n: int, **settings: Any) -> list[list[Completion]]: ...

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        *,
        n: int | None = None,
        each: Sequence[Mapping[str, Any]] | None = None,
        batch_size: int = DEFAULT_SLOTS,
        draft: Draft = "auto",
        **settings: Any,
    ) -> list[Completion] | list[list[Completion]]:
        """The prompts are all checked first, and then answered `batch_size` at a time.

        Args:
            n: gives each prompt a list of so many samples, which share its prefill.
            each: for every prompt, settings of its own that override the shared ones, such as {"seed": 3}.
        """
        count = 1 if n is None else n
        require_integer("n", count, 1, _MOST_SAMPLES)
        asked, session = settings_for_each(prompts, each, settings), self._session(draft=draft)
        requests = [self._request(session, prompt, **own) for prompt, own in asked]
        samples = [sample for request in requests for sample in samples_of(request, count)]
        done = list(map(session.completion, session.answer(samples, batch_size, "Generating")))
        return done if n is None else [done[start : start + n] for start in range(0, len(done), n)]


jax.tree_util.register_pytree_node(
    LanguageModel,
    lambda lm: ([lm.model], _Same([getattr(lm, each.name) for each in fields(lm)[1:]])),
    lambda rest, children: LanguageModel(*children, *rest.objects),
)


def require_model(function: str, *given: Any) -> None:
    for lm in given:
        if not isinstance(lm, LanguageModel):
            raise MoejaxError(f"{function} takes a model from `moejax.load` or `moejax.init`, not {lm!r:.60}")


def require_vocabulary(lm: LanguageModel, size: int, other: str) -> None:
    if size != (own := lm.config.vocabulary_size):
        raise MoejaxError(f"the model has a vocabulary of {own:,}, and the {other} one of {size:,}")


def require_same_tokens(lm: LanguageModel, other: LanguageModel, what: str) -> None:
    """Vocabularies of one size may still be different ones."""
    require_vocabulary(lm, other.config.vocabulary_size, what)
    if lm._load_tokenizer and other._load_tokenizer and lm._load_tokenizer is not other._load_tokenizer:
        own, theirs = (each.tokenizer.encode(_ANY_TEXT, add_bos=False) for each in (lm, other))
        if own != theirs:
            raise MoejaxError(f"the model and the {what} have different tokenizers, so their ids mean different things")
