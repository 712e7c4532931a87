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
    """A model with its tokenizer, as `moejax.load` and `moejax.init` make it.

    No method changes it. Those that give a new model share every array that they can. It is a pytree: pass it to
    `jax.jit`, and never close over it.

    Attributes:
        model: The Flax NNX module. Its float weights are `Param`s, and its adapters are `LoRAParam`s.
        context: The limit on prompt plus reply, if you gave one.
        history: The `History` of the training that made this model, if any did.
    """

    model: Decoder
    context: int | None = None
    _load_tokenizer: Callable[[], Tokenizer] | None = None
    _end_ids: Set[int] = frozenset()
    _sampling: Mapping[str, Any] = field(default_factory=dict)
    _draft: DraftHead | None = None
    _unwritable: frozenset[str] = frozenset()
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
        """The `ModelConfig`."""
        return self.model.config

    @property
    def mesh(self) -> Mesh | None:
        """The `jax.sharding.Mesh`, or None on one device."""
        return ModelLoader.of(self.model).mesh

    @property
    def tokenizer(self) -> Tokenizer:
        """The `Tokenizer`."""
        if self._load_tokenizer is None:
            raise MoejaxError("this checkpoint has no tokenizer, so it takes and gives only token ids")
        return self._load_tokenizer()

    @property
    def types(self) -> dict[str, str]:
        """Each tensor's type, such as "Q4_K", by its name."""
        return tensor_types(self.model)

    @property
    def kernels(self) -> dict[str, str]:
        """The backend that has run each operation so far."""
        return self.model.runtime.kernels.used

    @property
    def expert_paths(self) -> list[str]:
        """For each layer, whether its feed-forward part runs fused, and if not, why."""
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
        """Returns a model that routes differently.

        Calls compose: biases add up, masks and zeros unite, and the other settings replace what was there.

        Args:
            experts_per_token: One number for all layers, {layer: number} for some, or a list for the sparse layers.
            top_p: Keeps the fewest of a token's experts that carry this share of their weight.
            bias: {(layer, expert): amount}, or an array, to add to the router's logits.
            mask: (layer, expert) pairs that are never chosen, exactly as if they were pruned.
            zero: Pairs that are chosen as before, but add nothing.
            replay: A trace or its `expert_ids`. Each token takes the experts recorded at its place, with weights from
                the live router, and later tokens are routed live. To replay several, stack them on a batch axis and pad
                the end with -1.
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
        """Returns a model whose layers go on with `fn(x, at)` in place of the activation `x` at a point.

        Args:
            point: A name such as "residual" or "router_logits".
            fn: A pure function that keeps the shape. `at` is an `At`. The arrays in a `jax.tree_util.Partial` or an NNX
                module can change without compiling again.
            layers: The layers to edit. The default is all that have the point.
            state: The first values of a state. `fn(x, at, state)` then takes one token at a time, and returns `(x,
                state)`.
            seed: The seed of `at.key`.
        """
        require_integer("seed", seed, 0, 2**64 - 1)
        own_seed = int(np.random.SeedSequence([seed, len(self.model.edits)]).generate_state(1)[0])  # for each edit
        edit = self.model.runtime.partition.replicate(Edit.of(self.config, point, fn, layers, state, own_seed))
        return replace(self, model=self.model.with_edits((*self.model.edits, edit)))

    def swap(self, pattern: str, make: Callable[[Any], nnx.Module]) -> "LanguageModel":
        """Returns a model in which each module whose path matches `pattern` is replaced by `make(old)`.

        The pattern is a regular expression for paths such as `layers.3.mlp.gate`. Inner modules go first, and `old` is
        a copy.
        """
        return replace(self, model=swapped(self.model, pattern, make))

    def unedited(self) -> "LanguageModel":
        """Returns the same weights without the edits and routing that no file can hold."""
        count = self.model.routing.experts_per_token
        routing = Routing(count if isinstance(count, int) else None)
        return replace(self, model=self.model.with_edits(()).with_routing(routing))

    def tensors(self, match: str = "") -> dict[str, Float32[Array, "..."]]:
        """Returns float32 copies of the tensors whose names contain the regular expression `match`."""
        return decoded_tensors(self.model, match)

    def replace(
        self,
        tensors: Mapping[str, Float[ArrayLike, "..."] | None],
        quantize: str | None = None,
        experts_per_token: int | None = None,
    ) -> "LanguageModel":
        """Returns a model with these tensors, whose config follows their shapes.

        Args:
            tensors: New values by name. None removes a tensor. Layers may differ in their number of experts, but not in
                their widths.
            quantize: A type for the new matrices, such as "Q4_K". By default they stay floats, as norms and routers
                always do.
            experts_per_token: The new config's, which a model needs when it first gains experts.
        """
        model = replaced(self.model, tensors, quantize, experts_per_token)
        same_experts = model.config.experts_by_layer == self.config.experts_by_layer
        return replace(self, model=model, _prunings=self._prunings if same_experts else ())

    def prune(self, experts: Pairs | float, *, seed: int = 0) -> "LanguageModel":
        """Returns a model without these (layer, expert) pairs, or without this random fraction of each layer's."""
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
        """Returns a model with a LoRA adapter on each matrix whose name contains `match`.

        A matrix gains `NAME.lora_a` and a zero `NAME.lora_b`, unless it has them already. They add `alpha / rank * b @
        a`.
        """
        return replace(self, model=with_adapter(self.model, matched_adapter(self.model, match, rank, alpha, seed)))

    def merge_adapter(self, quantize: str | None = None) -> "LanguageModel":
        """Returns a model with the adapter added into its weights, as float32 or packed with the preset `quantize`."""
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
        """Writes the adapter as llama.cpp's GGUF file, or with `format="peft"` as a new folder."""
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
        """Turns a chat into `Inputs` for `logits`, `trace` or `generate`, decoding its images, videos and sounds.

        Args:
            tools: The functions that the model may call, in OpenAI's form.
            enable_thinking: Whether the model reasons first. By default the chat template decides.
            template: Any other variables for the chat template.
            add_generation_prompt: Whether to open a new message. By default it does, unless the last is the
                assistant's.
            continue_final_message: Leaves the last message open, for the model to go on with.
            max_pixels: The most pixels in an image or a frame.
            fps: How many frames to take from each second of a video.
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
        """Returns the `Tokens` that `finetune` would make of these records, for a loop of your own.

        Each sequence gets a row. With a `sequence_length`, texts are cut to it, and short records share rows.
        """
        return tokens_for_a_loop(records, Reading(self._tokenizing(), self._longest - 1), sequence_length)

    def logits(self, ids: Ids, segments: Segments = None) -> Float32[Array, "*batch tokens vocabulary"]:
        """Returns the logits after each token.

        Args:
            ids: Token ids, a text, a chat or `Inputs`. A list of texts or chats is padded on the right.
            segments: A number for each token. 0 marks padding, and each new number starts a new sequence.
        """
        reader = self._reader()
        return full_pass.logits(reader.runner, *tracing.rows_given(reader, ids, segments))

    def trace(self, ids: Ids, record: Points = (), segments: Segments = None) -> Trace:
        """Returns a `Trace` of each token's log-probability, routing and activations.

        `ids` and `segments` are as for `logits`. `record` is a list of points to keep in every layer, or a dict such as
        `{"residual": [12]}`.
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
        """Yields a `Trace` for each batch of a corpus, which is read as it is needed.

        Layers after the last one in `record` do not run, and the traces then have no `logprobs`. `context` and `chunks`
        are as for `expert_stats`.
        """
        rows = tracing.sequences_of(reader := self._reader(), data, context, chunks)
        return tracing.traces(reader, rows, record, batch_size, self._load_tokenizer)

    def unembed(self, residual: Float[ArrayLike, "*tokens hidden"]) -> Float32[Array, "*tokens vocabulary"]:
        """Returns the logits for a residual stream, through the final norm and the head."""
        return full_pass.unembed(self._runner(), residual)

    def cache(self, batch: int, length: int) -> Cache:
        """Returns an empty cache for `lm.model`, with room for `batch` sequences of `length` tokens."""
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
        """Writes the model to a GGUF file or a new folder.

        Args:
            format: "gguf", which a name ending in .gguf implies; "orbax", the default for other names; or
                "safetensors".
            dtype: The type of safetensors. The default is bfloat16.
            allow_requantize: Lets GGUF round an adapter into packed weights, and store types that it lacks as Q8_0.
            encoders: False leaves out the vision and audio encoders.
            draft: False leaves out the draft head.
            speech: False leaves out Qwen3-Omni's speech decoder, which moejax cannot write.
        """
        for keyword, wanted, part in [("speech", speech, "speech decoder"), ("draft", draft, "draft head")]:
            if wanted and keyword in self._unwritable:
                raise CheckpointError(
                    f"the model's {part} cannot be written; `save(..., {keyword}=False)` leaves it out"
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
        """Returns a `Completion` of a text, a chat, token ids or `Inputs`.

        A chat also takes the keywords of `prepare`. The checkpoint's own settings come before the defaults given here.
        Biases and schemas apply first, then penalties, temperature, top-k, top-p and min-p.

        Args:
            draft: The source of guesses for speculative decoding: "auto", "lookup", "head", another model, or None.
            max_tokens: The most tokens in the reply. The default is the rest of the context, or 1,024 for raw text.
            min_tokens: Until the reply has this many tokens, it does not end.
            temperature: 0.7 by default. 0 is greedy.
            top_k: 20 by default. 0 turns it off.
            top_p: 0.8 by default. 1 turns it off.
            min_p: 0 by default, which is off.
            repetition_penalty: For tokens in the prompt or the reply. 1 by default, which is off.
            presence_penalty: Taken once from the logit of each token in the reply.
            frequency_penalty: Taken from that logit for each time that the token has come.
            seed: Random by default.
            stop: Up to 256 strings of up to 1,024 characters, any of which ends the reply.
            ignore_eos: Goes on past end tokens.
            ignore_unsupported: Generates without those of the checkpoint's settings that moejax cannot apply.
            schema: A JSON schema or pydantic class that the answer must satisfy.
            regex: A pattern that the whole answer must match.
            logit_bias: {token id: amount} to add to the logits. -inf bans a token.
            experts_per_token: The number for this reply.
            record: Points to keep in the reply's `trace`. Any but `attention` will do.
        """
        session = self._session(draft=draft)
        return session.stream(self._request(session, prompt, **settings)).finish()

    def stream(self, prompt: Prompt, *, draft: Draft = "auto", **settings: Any) -> Generation:
        """Like `generate`, but returns a `Generation`, which yields the text piece by piece."""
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
        """Like `generate`, but for a list of prompts.

        Args:
            n: Gives each prompt a list of this many samples, which share its prefill.
            each: For every prompt, settings that override the shared ones, such as {"seed": 3}.
            batch_size: How many replies are made at a time, up to 1,024.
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
