"""A `ModelConfig` from plain data, as `dataclasses.asdict` gives it."""

from dataclasses import fields
from typing import Any

from moejax.checkpoints.settings import Settings
from moejax.errors import CheckpointError
from moejax.kernels import RouterConfig
from moejax.models.family import family_of
from moejax.nn.config import DeltaNet, ModelConfig, Yarn


def _build(kind: Any, settings: Settings, **nested: Any) -> Any:
    known = {field.name: field for field in fields(kind)}
    for key in settings.values:
        if key not in known:
            raise settings.error(key, "is not a known setting")
        if known[key].type is bool:
            settings.get(key, bool)
    try:
        return kind(**{**settings.values, **nested})
    except TypeError as error:
        raise CheckpointError(f"{settings.path}: {error}") from None


def _delta(settings: Settings) -> Any:
    return _build(DeltaNet, settings, layers=tuple(settings.get_list("layers", int)))


def config_from_table(settings: Settings) -> ModelConfig:
    config = _build(
        ModelConfig,
        settings,
        router=_build(RouterConfig, settings.table("router")),
        yarn=_build(Yarn, settings.table("yarn")) if settings.get("yarn", dict, None) else None,
        delta=_delta(settings.table("delta")) if settings.get("delta", dict, None) else None,
        dense_layers=tuple(settings.get_list("dense_layers", int)),
        expert_counts=tuple(settings.get_list("expert_counts", int, [])),
        rope_sections=tuple(settings.get_list("rope_sections", int, [])),
    )
    family_of(config)  # which refuses one that is not known
    return config
