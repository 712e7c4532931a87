"""Fine-tuning, DPO and GRPO: each reads its data, chooses its loss, and hands both to the one loop."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import jax
import optax
from jax import Array

from moejax.api.language_model import LanguageModel, require_model, require_same_tokens
from moejax.api.prompts import Reader, make_request
from moejax.api.tracing import require_one_sequence_if_replayed
from moejax.checkpoints.local_copies import local_copy
from moejax.data.corpus import Stream
from moejax.data.forms import Chat, prompt_of
from moejax.data.records import Data, blamed, read_items, refuse_one_word, stream_of
from moejax.data.tokens import require_text_alone
from moejax.decoder import Decoder
from moejax.errors import MoejaxError, require_kind, require_known
from moejax.inference.generation import Session
from moejax.inference.reply import Request
from moejax.nn.tree import has_custom_code
from moejax.paths import any_path
from moejax.training.data import Dataset, Preferences, Reading, Source, with_progress
from moejax.training.gradients import Loss
from moejax.training.history import History
from moejax.training.loop import Hooks, train
from moejax.training.objectives import Dpo, Grpo, TokenLoss, divergence
from moejax.training.resuming import begun_with
from moejax.training.rollouts import Prompt, Reward, Rollouts
from moejax.training.settings import DpoTraining, GrpoTraining, Training
from moejax.training.streaming import Streamed
from moejax.training.trackers import require_tracker
from moejax.training.trainer import Work

_OF_ADAMW = ("learning_rate", "warmup_steps", "schedule", "weight_decay", "clip_norm")
_BEST_ADAPTER = "best.gguf"
Folder = str | os.PathLike[str] | Literal[False] | None
Settings = TypeVar("Settings", bound=Training)


class StepReport(dict[str, float]):
    """What a callback is given: the step's row of the history, with a hold on the training."""

    history: History  # so far

    def __init__(self, history: History, make_model: Callable[[], LanguageModel]) -> None:
        super().__init__(history.rows[-1])
        self.history = history
        self._make_model: Callable[[], LanguageModel] | None = make_model
        self._model: LanguageModel | None = None
        self._stops = False

    @property
    def model(self) -> LanguageModel:
        """As this step has left it. It is a copy, which later steps leave alone."""
        if self._model is None:
            if self._make_model is None:
                raise MoejaxError("a step's model must be asked for within the callback; later steps have changed it")
            self._model = self._make_model()
        return self._model

    def stop(self) -> None:
        """Makes this step the last. It is validated and saved as a last step is."""
        self._stops = True

    def __reduce__(self) -> Any:
        """A copy, such as a queue makes, is only the row."""
        return dict, (dict(self),)


Callback = Callable[[StepReport], object]


@dataclass(frozen=True)
class _Call(Generic[Settings]):
    """What the three functions share, checked."""

    lm: LanguageModel
    settings: Settings
    optimizer: optax.GradientTransformation | None
    folder: Path | Literal[False] | None
    allow_mismatch: bool
    callback: Callback | None

    def _around(self, model: Decoder, history: History | None = None) -> LanguageModel:
        is_balanced = self.lm._has_balanced_biases or bool(self.settings.balance_rate)
        return replace(self.lm, model=model, history=history, _has_balanced_biases=is_balanced)

    def _after_step(self, history: History, make_model: Callable[[], Decoder]) -> bool:
        if self.callback is None:
            return False
        self.callback(report := StepReport(history, lambda: self._around(make_model())))
        report._make_model = None
        return report._stops

    def _export_best(self, model: Decoder) -> None:
        """If an adapter's file can hold all that is trained."""
        best = self._around(model).unedited()
        if self.folder and self.settings.lora_rank and best._is_all_in_its_adapter:
            with local_copy(self.folder) as copy:
                best.save_adapter(copy.local / _BEST_ADAPTER)
                copy.upload()

    def run(
        self,
        read: Callable[[Data], Source],
        data: Data,
        validation: Data | None,
        loss: Loss,
        stream: Callable[[Stream], Source] | None = None,
    ) -> LanguageModel:
        if self.settings.keep_best and validation is None:
            raise MoejaxError("keep_best needs validation data, by which to tell the best")
        refuse_one_word(data)
        source, held_out = stream(files) if stream and (files := stream_of(data)) else read(data), None
        if validation is not None:
            if isinstance(source, Streamed):
                source.require_apart_from(validation)
            with blamed("in the validation data"):
                refuse_one_word(validation)
                held_out = read(validation)
        work = Work(self.lm.model, source, held_out, loss, self.settings, self.optimizer)
        return self._around(*train(work, Hooks(self._after_step, self._export_best), self.folder, self.allow_mismatch))


def _has_own_code(models: list[LanguageModel]) -> bool:
    """Edits and custom modules may look along a row, and so see whatever else is there."""
    return any(lm.model.edits or has_custom_code(lm.model) for lm in models)


def _reading(models: list[LanguageModel], settings: Training) -> Reading:
    """For models that all see the data. The first tokenizes."""
    may_share_tokens = settings.packing is True and not _has_own_code(models)
    context, data_size = min(lm._longest for lm in models), models[0].model.runtime.partition.data_size
    return Reading(models[0]._tokenizing(), context, may_share_tokens, data_size)


def _folder_of(checkpoint_dir: Folder) -> Path | Literal[False] | None:
    if checkpoint_dir is None or checkpoint_dir is False:
        return checkpoint_dir
    require_kind("checkpoint_dir", checkpoint_dir, str | os.PathLike, "a folder, or False")  # type: ignore[arg-type]
    return any_path(checkpoint_dir)


def _checked(
    kind: type[Settings],
    models: list[LanguageModel],
    given: dict[str, Any],
    optimizer: optax.GradientTransformation | None,
    checkpoint_dir: Folder,
    allow_mismatch: bool,
    callback: Callback | None,
) -> _Call[Settings]:
    """All the `models` see the batches, and the first is trained."""
    lm, folder = models[0], _folder_of(checkpoint_dir)
    for name in given:
        require_known("the setting", name, [field.name for field in fields(kind)])
    if optimizer is not None:
        require_kind("the optimizer", optimizer, optax.GradientTransformation, "one of optax's, as optax.adam(1e-3) is")
        for name in (name for name in _OF_ADAMW if given.get(name) is not None):
            raise MoejaxError(f"{name} is a setting of the built-in AdamW; with an optimizer, build it into that")
    if callback is not None:
        _require_function("the callback", callback)
    settings = kind(**given).with_defaults({"packing": not _has_own_code(models)} | begun_with(folder or None))
    settings = replace(settings, batch_size=settings.batch_size or lm.model.runtime.partition.data_size)
    require_tracker(settings)
    return _Call(lm, settings, optimizer, folder, allow_mismatch, callback)


def _require_function(what: str, given: Any) -> None:
    if not callable(given):
        raise MoejaxError(f"{what} must be a function, not {given!r:.60}")


def _dataset(kind: type[Dataset], models: list[LanguageModel], settings: Training, data: Data) -> Dataset:
    dataset = kind.read(data, _reading(models, settings), settings)
    for lm in models:
        require_one_sequence_if_replayed(lm.model, dataset.sequence_count)
    return dataset


def _streamed(models: list[LanguageModel], settings: Training, stream: Stream) -> Streamed:
    if jax.process_count() > 1 and not models[0].model.runtime.partition.spans_processes:
        raise MoejaxError('in a job, all processes read a stream together, so load the model with mesh="auto"')
    for lm in models:
        require_one_sequence_if_replayed(lm.model, 2)
    return Streamed(stream, _reading(models, settings).anew, settings)


def finetune(
    lm: LanguageModel,
    data: Data,
    *,
    validation: Data | None = None,
    loss: Callable[..., Array] | None = None,
    teacher: LanguageModel | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: Folder = None,
    allow_mismatch: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> LanguageModel:
    """A new model, trained under `lm`'s routing and edits, which stay frozen. Its `history` has the losses.

    Args:
        data: texts, chats, prompts with completions or token ids: one, a list, a `datasets` object or a Path to a file.
            A `Stream`, or the Path of a folder or a pattern, is read as the training goes.
        validation: held-out data, whose loss is measured before the first step and on a schedule.
        loss: `loss(logits, targets)` gives each token's, in place of the cross-entropy. A teacher's logits come third.
        teacher: the loss is then KL(teacher || student) at the same tokens.
        optimizer: in place of AdamW and the settings for its rate, schedule, decay and clipping.
        checkpoint_dir: where to keep checkpoints, on a disk or in a bucket. The same call resumes from the latest.
            Without one, a long training keeps them in runs/checkpoints until it ends. With False it keeps none.
        allow_mismatch: resume even though the model, the data or the settings are not those of the checkpoint.
        callback: given each step's row of the history, which also has the `model`, the `history` and `stop()`.
        settings: steps, epochs, lora_rank, lora_alpha, targets, learning_rate, warmup_steps, schedule, weight_decay,
            clip_norm, batch_size, accumulation, sequence_length, packing, balance_loss, z_loss, balance_rate, shuffle,
            seed, checkpoint_every, keep_every, validate_every, keep_best, tracker and profile.
    """
    require_model("finetune", *(models := [lm] if teacher is None else [lm, teacher]))
    call = _checked(Training, models, settings, optimizer, checkpoint_dir, allow_mismatch, callback)
    if teacher:
        require_same_tokens(lm, teacher, "teacher")
        if teacher.model.runtime.partition.replicated != lm.model.runtime.partition.replicated:
            raise MoejaxError("the teacher must be on the same devices as the student, and on the same mesh")
    chosen = Loss()
    if loss is not None:
        _require_function("the loss", loss)
    if loss is not None or teacher:
        objective = TokenLoss.of(loss or divergence, lm.config.vocabulary_size, has_teacher=bool(teacher))
        chosen = Loss(objective, teacher.model if teacher else None, objective.digest if loss else None)
    read, stream = partial(_dataset, Dataset, models, call.settings), partial(_streamed, models, call.settings)
    return call.run(read, data, validation, chosen, stream)


def dpo(
    lm: LanguageModel,
    pairs: Data,
    beta: float = DpoTraining.beta,
    *,
    validation: Data | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: Folder = None,
    allow_mismatch: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> LanguageModel:
    """A new model that prefers the chosen replies. `lm` itself is the reference. The rest is as in `finetune`.

    Args:
        pairs: records of prompt, chosen and rejected, as texts or as messages.
        beta: the higher, the closer the model stays to the reference.
    """
    require_model("dpo", lm)
    call = _checked(DpoTraining, [lm], settings | {"beta": beta}, optimizer, checkpoint_dir, allow_mismatch, callback)
    loss = Loss(Dpo(call.settings.beta), lm.model, "DPO")
    return call.run(partial(_dataset, Preferences, [lm], call.settings), pairs, validation, loss)


def _request_for(reader: Reader, prompt: Any, max_tokens: int) -> Request:
    if not isinstance(prompt, Chat):
        return make_request(reader, prompt, max_tokens=max_tokens)
    messages, tools, variables = require_text_alone(prompt)
    return make_request(reader, messages, max_tokens=max_tokens, tools=tools, template=variables)


def _rollouts(lm: LanguageModel, reward: Reward, settings: GrpoTraining, data: Data) -> Rollouts:
    """None of the checkpoint's settings for generating applies, since any would change the policy."""
    reader = replace(lm._reader(), defaults={}, metadata={})
    reading, prompts = _reading([lm], settings), []
    for place, record in with_progress(read_items(data)):
        with blamed(place):
            prompt = prompt_of(record)
            request = _request_for(reader, prompt, settings.max_tokens)
            reading.note(record, has_text=isinstance(prompt, str | Chat))
            reading.count(len(request.prompt))
        prompts.append(Prompt(place, record, request))
    if not prompts:
        raise MoejaxError("the data has no prompts")

    def session_of(model: Decoder, context: int) -> Session:
        return replace(lm, model=model, context=context)._session(draft=None)

    return Rollouts(prompts, reading, reward, session_of, settings)


def grpo(
    lm: LanguageModel,
    prompts: Data,
    reward: Reward,
    group_size: int = GrpoTraining.group_size,
    max_tokens: int = GrpoTraining.max_tokens,
    *,
    validation: Data | None = None,
    optimizer: optax.GradientTransformation | None = None,
    checkpoint_dir: Folder = None,
    allow_mismatch: bool = False,
    callback: Callback | None = None,
    **settings: Any,
) -> LanguageModel:
    """A new model that earns more reward. It samples and trains from one copy of the weights.

    Args:
        prompts: texts, chats or ids, or records that have one under "prompt". A step takes batch_size * accumulation.
        reward: `reward(record, completion)` gives a number, from the record as it was given and a `Completion`.
        group_size: replies to each prompt, which are judged against one another.
        max_tokens: in a reply.
        validation: held-out prompts, whose mean reward is measured.
        settings: those of `finetune`, and beta, epsilon, epsilon_high, ratio, updates, replay and slots.
    """
    require_model("grpo", lm)
    _require_function("the reward", reward)
    settings |= {"group_size": group_size, "max_tokens": max_tokens}
    call = _checked(GrpoTraining, [lm], settings, optimizer, checkpoint_dir, allow_mismatch, callback)
    own = call.settings
    require_one_sequence_if_replayed(lm.model, own.group_size)
    if own.replay and not lm.config.sparse_layers:
        raise MoejaxError("there is nothing to replay: this model has no experts")
    high = own.epsilon if own.epsilon_high is None else own.epsilon_high
    loss = Loss(Grpo(own.beta, own.epsilon, high, own.ratio == "sequence"), lm.model if own.beta else None, "GRPO")
    return call.run(partial(_rollouts, lm, reward, own), prompts, validation, loss)
