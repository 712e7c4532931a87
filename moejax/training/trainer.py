"""A model in training: one step, or one validation, at a time."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from moejax.checkpoints.live import with_adapter
from moejax.decoder import Decoder
from moejax.errors import MoejaxError
from moejax.inference.hardware import peak_flops
from moejax.quant import AdaptedWeight
from moejax.roles import WeightName
from moejax.training.batches import real_tokens, scored_tokens
from moejax.training.data import Source, Step
from moejax.training.flops import Flops
from moejax.training.gradients import Loss, gradients, measure
from moejax.training.history import History, Row
from moejax.training.optimizer import Optimizer, State, learning_rate
from moejax.training.parameters import ModelParameters, gathered, new_adapter, targeted, trainable, with_trained
from moejax.training.routers import biases_of, health, rebalanced, with_biases
from moejax.training.settings import Training


class Progress(NamedTuple):
    """All that a checkpoint holds."""

    state: State
    history: History
    best: ModelParameters | None  # as they were at the lowest validation loss
    position: dict[str, Any] | None  # in the data


@dataclass(frozen=True)
class Work:
    """All that decides what a training comes to."""

    model: Decoder
    data: Source
    validation: Source | None
    loss: Loss
    settings: Training
    optimizer: optax.GradientTransformation | None


def _require_finite(row: Row, what: str) -> None:
    if not all(map(math.isfinite, row.values())):
        raise MoejaxError(f"at step {row['step']} {what} is not finite; lower the learning rate")


def _flops_of(model: Decoder, settings: Training) -> Flops:
    weights = model.weights()

    def rank(name: WeightName) -> int:
        return weight.update.rank if isinstance(weight := weights[name], AdaptedWeight) else 0

    trained = {name: rank(name) for name in targeted(model, settings)}
    return Flops.of(model.config, model.weight_shapes(), trained, model.routing.counts(model.config))


class Trainer:
    """`model` always holds the arrays of `state`, which the next update uses up."""

    def __init__(self, work: Work, keeps_best: bool) -> None:
        settings, partition = work.settings, work.model.runtime.partition
        model = with_biases(work.model) if settings.balance_rate else work.model
        model = with_adapter(model, new_adapter(model, settings))
        parameters = trainable(model, settings)
        shares = (partition.training_sharding(array).shard_shape(array.shape) for array in jax.tree.leaves(parameters))
        size = 4 * sum(map(math.prod, shares))
        copies = 4 + keeps_best  # the parameters, their gradients and AdamW's two moments
        partition.require_memory(
            copies * size, "the state of training", "use LoRA, a lower rank, fewer targets or more devices"
        )

        self._work, self._keeps_best, self._optimizer = work, keeps_best, Optimizer(partition, settings, work.optimizer)
        self.model, self._flops, self._peak_flops = model, _flops_of(model, settings), peak_flops(partition)
        state = self._optimizer.first_state(parameters, biases_of(model) if settings.balance_rate else {})
        self.resume(Progress(state, History(), None, None))

    def resume(self, progress: Progress) -> None:
        self.state, self.history, self.best, self._position = progress
        if self._position is not None:
            self._work.data.seek(self._position)
        self.model = self.model_with(self.state.trained)

    @property
    def progress(self) -> Progress:
        return Progress(self.state, self.history, self.best, self._position)

    def copy_of_trained(self) -> ModelParameters:
        return jax.tree.map(jnp.copy, self.state.trained)

    def model_with(self, trained: ModelParameters) -> Decoder:
        return with_trained(self.model, trained)

    def finished_model(self) -> Decoder:
        """The last or the best model. The optimizer's state is freed first, to make room for gathering it."""
        if self._work.settings.keep_best and self.best is not None:
            self.model = self.model_with(self.best)
        del self.state, self.best
        return gathered(self.model)

    def _update(self, step: Step) -> tuple[Row, list[Any]]:
        work, model = self._work, self.model
        if model.edits:
            model = model.with_edits(tuple(edit.in_step(len(self.history.rows)) for edit in model.edits))
        with jax.profiler.TraceAnnotation("gradients"):
            found, measured = gradients(model, self.state.parameters, work.loss, step, work.settings)
        with jax.profiler.TraceAnnotation("optimizer"):
            self.state, norm = self._optimizer.update(self.state, found)
        self.model = self.model_with(self.state.trained)
        return measured.means() | {"gradient_norm": float(norm)}, measured.routers

    def take_step(self) -> float:
        """Takes one step, and returns its speed in tokens per second."""
        work, start, number = self._work, time.perf_counter(), len(self.history.rows) + 1
        settings = work.settings
        with jax.profiler.TraceAnnotation("data"):
            step = work.data.step(number, self.model)
        self._position = work.data.position
        updates, routers = zip(*(self._update(step) for _ in range(settings.updates_per_step)), strict=True)
        row: Row = {"step": number} | {name: sum(each[name] for each in updates) / len(updates) for name in updates[0]}
        _require_finite(row, "the loss or its gradient")

        loads, of_routers = health(self.model.config, routers[0])
        if settings.balance_rate:
            biases = rebalanced(self.model, self.state.biases, loads, settings.balance_rate)
            self.state = self.state._replace(biases=biases)
            self.model = self.model_with(biases)

        row |= {**step.measures, **of_routers}
        if work.optimizer is None:
            row["learning_rate"] = float(learning_rate(settings, number - 1))
        row["tokens"] = scored_tokens(step.batches)
        row["padding"] = 1 - real_tokens(step.batches) / sum(examples.batch.ids.size for examples in step.batches)
        row["flops"] = settings.updates_per_step * self._flops.in_step(step.batches)
        row["seconds"] = time.perf_counter() - start
        if self._peak_flops:
            row["mfu"] = row["flops"] / row["seconds"] / self._peak_flops
        row["peak_memory"] = self.model.runtime.partition.peak_bytes()
        self.history.rows.append(row)
        self.history._loads.append(loads)
        return sum(int(examples.batch.stops.sum()) for examples in step.batches) / row["seconds"]

    def validate(self) -> Row | None:
        """Measures the held-out data. Returns None if there is none, or if this step is validated already."""
        number, done = len(self.history.rows), self.history.validation
        if self._work.validation is None or (done and done[-1]["step"] == number):
            return None
        step = self._work.validation.validation(self.model)
        row: Row = {"step": number, **step.measures}
        if step.batches:
            row |= measure(self.model, self.state.parameters, self._work.loss, step).means()
        _require_finite(row, "the validation loss")
        self.history.validation.append(row)
        if self._keeps_best and self.history.best is row:
            self.best = self.copy_of_trained()
        return row
