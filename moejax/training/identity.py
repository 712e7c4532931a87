"""What must stay the same for a fine-tuning to resume. The mesh, the backend and the files' places may change."""

import json
from dataclasses import dataclass
from typing import Any

import optax

from moejax.checkpoints.identity import LAYOUTS, Identity, differences, fingerprint, model_identity
from moejax.checkpoints.settings import Settings
from moejax.decoder import Decoder
from moejax.digests import computation_of, unusual_fields
from moejax.training.data import Dataset
from moejax.training.settings import Training


def _optimizer_digest(optimizer: optax.GradientTransformation, parameters: Any) -> str:
    """Of its first state and its rule, with any schedule or mask."""

    def first_step(gradients: Any, parameters: Any) -> Any:
        return optimizer.update(gradients, optimizer.init(parameters), parameters)

    return computation_of(first_step, parameters, parameters).digest


@dataclass(frozen=True)
class TrainingIdentity:
    model: Decoder
    teacher: Decoder | None
    data: Dataset
    settings: Training
    optimizer: optax.GradientTransformation | None
    parameters: Any  # their shapes, which no mesh has padded

    def _fixed_settings(self) -> dict[str, Any]:
        """Under a constant schedule, a finished run can be extended."""
        free = {"checkpoint_every"} | ({"steps"} if self.settings.schedule == "constant" else set())
        fixed = {name: value for name, value in unusual_fields(self.settings).items() if name not in free}
        return dict(json.loads(json.dumps(fixed)))  # with lists for tuples, as they are stored

    def _of_model(self, model: Decoder, owner: str, stored: Settings | None) -> Identity:
        layout = stored.choice(f"{owner} layout", LAYOUTS, "file") if stored else None
        found = model_identity(model, layout, [(self.settings.batch_size or 1, length) for length in self.data.lengths])
        return {f"{owner} {key}": value for key, value in found.items() if key not in ("backend", "dtype")}

    def identity(self, stored: Settings | None = None) -> Identity:
        """In a form that can be compared with the `stored` one, if there is one."""
        found = self._of_model(self.model, "model's", stored) | self.data.identity | self._fixed_settings()
        if self.teacher:
            found |= self._of_model(self.teacher, "teacher's", stored)
        if self.optimizer:
            found["optimizer"] = _optimizer_digest(self.optimizer, self.parameters)
        return found

    def _identity_in_version_1(self) -> Identity:
        found = {"model": fingerprint(self.model, any_layout=True), "data": self.data.identity["data"]}
        if self.teacher:
            found["teacher"] = fingerprint(self.teacher, any_layout=True)
        return found | self._fixed_settings()

    def differences(self, stored: Settings, version: int) -> str:
        return differences(dict(stored.values), self.identity(stored) if version > 1 else self._identity_in_version_1())
