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
    """What a training's callback is given: a dict of the step's measures.

    Attributes:
        history: The `History` so far.
    """

    history: History  # so far

    def __init__(self, history: History, make_model: Callable[[], LanguageModel]) -> None:
        super().__init__(history.rows[-1])
        self.history = history
        self._make_model: Callable[[], LanguageModel] | None = make_model
        self._model: LanguageModel | None = None
        self._stops = False

    @property
    def model(self) -> LanguageModel:
        """A copy of the model as this step left it. Ask for it within the callback."""
        if self._model is None:
            if self._make_model is None:
                raise MoejaxError("a step's model must be asked for within the callback; later steps have changed it")
            self._model = self._make_model()
        return self._model

    def stop(self) -> None:
        """Makes this step the last. It is validated and saved as usual."""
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
    """Trains a model on some data, and returns the new model with its `history`.

    Args:
        data: Texts, chats or records, as a list, a `datasets` object or a `Path`. A `Stream`, folder or pattern is
            streamed.
        validation: Held-out data, which is measured before the first step, along the way, and at the end.
        loss: `loss(logits, targets)` gives each token's loss, in place of the cross-entropy. A teacher's logits come
            third.
        teacher: A model to imitate. The loss is then KL(teacher || student).
        optimizer: An optax optimizer, in place of AdamW and its settings. It is slower to compile for a deep model.
        checkpoint_dir: A folder or bucket for checkpoints, from which the same call resumes. False keeps none.
        allow_mismatch: Resumes even if the model, data or settings differ from the checkpoint's.
        callback: A function that is given a `StepReport` after each step.
        steps: 200 by default, unless you give `epochs`. Short data is repeated.
        epochs: Passes over the data. With `steps` too, training ends at whichever comes first.
        lora_rank: 8 by default. 0 trains the weights themselves. A weight that has an adapter goes on with it.
        lora_alpha: Twice the rank by default.
        targets: What to train: by default `attention`, `experts` and `dense`, and at rank 0 everything. `router` trains
            at full rank. `norms` and `vocabulary` need rank 0.
        learning_rate: 2e-4 by default, which suits LoRA. It is 5e-5 for DPO, and 3e-5 for GRPO.
        schedule: `linear`, the default, falls to 0, and `cosine` to a tenth. `constant` does not fall or warm up.
        warmup_steps: A twentieth of the steps by default.
        weight_decay: 0 by default.
        clip_norm: The largest norm of the gradient. 1 by default.
        batch_size: The rows in a batch. The default is the size of the mesh's `data` axis.
        accumulation: The batches in a step. 1 by default.
        sequence_length: The tokens in a row. 512 by default. A longer chat gets a longer row.
        packing: True packs short records into rows, and is the default unless the model has edits or custom modules.
            False gives each record a row. "joined" joins texts end to end, as in pre-training.
        balance_loss: The weight of transformers' auxiliary loss for routers. 0 by default.
        z_loss: The weight of the routers' z-loss. 0 by default.
        balance_rate: How far each step moves an expert's selection bias against its load. DeepSeek-V3 uses 1e-3.
        shuffle: True by default.
        seed: 0 by default.
        checkpoint_every: The steps between checkpoints. 50 by default.
        keep_every: Also keeps the checkpoints at multiples of this step.
        validate_every: A tenth of the steps by default.
        keep_best: Returns the model with the lowest validation loss, in place of the last.
        tracker: "tensorboard" or "wandb", perhaps followed by ":FOLDER" or ":PROJECT". wandb is tested only offline.
        profile: (first, last) steps to trace for XProf or Perfetto, into `profile/` among the checkpoints, or
            `runs/profile`.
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
    """Trains a model to prefer the chosen replies, with `lm` itself as the reference.

    It takes the settings of `finetune`. Its history also has `accuracy`, `chosen_reward` and `rejected_reward`.

    Args:
        pairs: Records of `prompt`, `chosen` and `rejected`, as texts or as messages.
        beta: The higher it is, the closer the model stays to the reference.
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
    """Trains a model to earn more reward.

    It takes the settings of `finetune`. Its history also has `reward`, `reply_tokens`, `kl`, `ratio_gap` (how far the
    sampler's probabilities are from the trainer's), and the shares `cut_off`, `tied_groups` and `clipped`.

    Args:
        prompts: Texts, chats or token ids, or records that have one under `prompt`.
        reward: `reward(record, completion)` returns a number, from your record and a `Completion`.
        group_size: The replies to each prompt, which are judged against one another.
        max_tokens: The most tokens in a reply.
        validation: Held-out prompts. Their `loss` is the negated mean reward.
        accumulation: 4 by default. A step takes `batch_size * accumulation` prompts.
        updates: The updates from each step's samples. 1 by default.
        epsilon: How far below 1 a probability ratio is clipped. 0.2 by default.
        epsilon_high: How far above 1 it is clipped. The default is `epsilon`.
        ratio: "token", the default, weighs every token the same, as DAPO does. "sequence" is GSPO, whose paper clips at
            3e-4 and 4e-4.
        beta: The weight of the KL divergence from `lm`. 0 by default.
        replay: Makes the trainer use the experts that the sampler chose.
        slots: How many replies are sampled at a time. 32 by default.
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
