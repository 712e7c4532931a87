"""What must stay the same for a training to resume. The mesh, the backend and the files' places may change."""

import json
from dataclasses import dataclass
from typing import Any

import optax

from moejax.checkpoints.identity import LAYOUTS, Identity, differences, fingerprint, model_identity
from moejax.decoder import Decoder
from moejax.digests import computation_of, digest, unusual_fields
from moejax.settings import Settings
from moejax.training.settings import JOINED
from moejax.training.trainer import Work

_FREE_SETTINGS = {"steps", "epochs", "checkpoint_every", "validate_every", "keep_best", "tracker", "slots"}
_FREE_SETTINGS |= {"keep_every", "profile"}
# Those of version 1, whose manifests leave them out.
OLD_DEFAULTS = {"learning_rate": 1e-3, "warmup_steps": 0, "schedule": "constant", "packing": JOINED}


def with_old_defaults(stored: Settings) -> Identity:
    identity = {key: value for key, value in stored.values.items() if key not in _FREE_SETTINGS}
    return identity if "packing" in identity else OLD_DEFAULTS | identity


def _optimizer_digest(optimizer: optax.GradientTransformation, parameters: Any) -> str:
    """A digest of the optimizer's initial state and update rule, with any schedule or mask."""

    def first_step(gradients: Any, parameters: Any) -> Any:
        return optimizer.update(gradients, optimizer.init(parameters), parameters)

    return computation_of(first_step, parameters, parameters).digest


@dataclass(frozen=True)
class TrainingIdentity:
    work: Work
    parameters: Any  # their shapes, which no mesh has padded

    @property
    def _teacher(self) -> Decoder | None:
        reference = self.work.loss.reference
        return None if reference is self.work.model else reference

    def _fixed_settings(self) -> dict[str, Any]:
        unusual = unusual_fields(self.work.settings)
        fixed = {name: value for name, value in unusual.items() if name not in _FREE_SETTINGS}
        return dict(json.loads(json.dumps(fixed)))  # with lists for tuples, as they are stored

    def _of_model(self, model: Decoder, owner: str, stored: Settings | None) -> Identity:
        layout = stored.choice(f"{owner} layout", LAYOUTS, "file") if stored else None
        shapes = [(self.work.settings.rows_at_once, length) for length in self.work.data.lengths]
        found = model_identity(model, layout, shapes)
        return {f"{owner} {key}": value for key, value in found.items() if key not in ("backend", "dtype")}

    def additions(self) -> Identity:
        """The parts of the identity that version 1 did not have."""
        validation = self.work.validation
        return {"loss": self.work.loss.name, "validation": validation.identity["data"] if validation else None}

    def identity(self, stored: Settings | None = None) -> Identity:
        """The identity, in a form that can be compared with the `stored` one, if there is one."""
        work = self.work
        found = self._of_model(work.model, "model's", stored) | work.data.identity | self._fixed_settings()
        if self._teacher:
            found |= self._of_model(self._teacher, "teacher's", stored)
        if work.optimizer:
            found["optimizer"] = _optimizer_digest(work.optimizer, self.parameters)
        return found | self.additions()

    def short_name(self) -> str:
        """A short digest that is quick, since it leaves out the weights. Different digests mean different trainings."""
        work = self.work
        facts = [unusual_fields(work.model.config), work.data.identity, work.settings.steps]
        return digest([*facts, self.additions()])[:8]

    def _identity_in_version_1(self) -> Identity:
        found = {"model": fingerprint(self.work.model, any_layout=True), "data": self.work.data.identity["data"]}
        if self._teacher:
            found["teacher"] = fingerprint(self._teacher, any_layout=True)
        return found | self._fixed_settings() | self.additions()

    def differences(self, stored: Settings, version: int) -> str:
        own = self.identity(stored) if version > 1 else self._identity_in_version_1()
        return differences(with_old_defaults(stored), own)
