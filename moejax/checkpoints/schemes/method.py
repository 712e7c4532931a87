"""What the methods in a `quantization_config` share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable

from moejax.checkpoints.schemes.scheme import Scheme
from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.activation_scales import take_activation_scales, warn_of_activations
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.raw import RawTensor
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.quant.formats import FLOAT8_NAMES
from moejax.quant.packed import FLOAT_TYPES


def require_understood(settings: Settings, keys: Collection[str]) -> None:
    settings.refuse_others(keys, "moejax does not implement it, so the weights might come out wrong")


class Method(Scheme, ABC):
    """A module's tensors tell whether it is packed, since libraries pass over some that no config lists."""

    KEYS: Collection[str]  # those that are honoured, or that change no weight
    FUSES_EXPERTS = False

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        super().__init__(pool, settings)
        require_understood(settings, {"quant_method", *self.KEYS})
        self._modules = dict.fromkeys(name.rpartition(".")[0] for name in pool)
        self._listed_in: dict[str, str] = {}
        self._decoded: list[str] = []
        self._activations = take_activation_scales(pool)

    @property
    def modules(self) -> list[str]:
        return list(self._modules)

    def leave_out(self, key: str, modules: Iterable[str]) -> None:
        self._listed_in |= dict.fromkeys(modules, key)

    def note_activations(self, settings: Settings, *keys: str) -> None:
        """Any of these keys, if it is set, asks for rounded activations."""
        self._activations[:0] = [key for key in keys if settings.values.get(key)]

    def plane(self, module: str, name: str) -> RawTensor:
        return self.pool.take(f"{module}.{name}", f"{module} is quantized, and needs it")

    def has(self, name: str) -> bool:
        return name in self.pool or name.removesuffix(".weight") in self._modules

    @abstractmethod
    def _packed(self, module: str, columns: int, transposed: bool) -> StoredTensor: ...

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        if not self.has(name) or (name in self.pool and self.pool.take(name).type_name in FLOAT_TYPES):
            return super().matrices(name, columns, transposed)
        if key := self._listed_in.get(module := name.removesuffix(".weight")):
            raise self.settings.error(key, f"says that {module} is not quantized, but it has no float weight")
        if module == name and not self.FUSES_EXPERTS:
            raise self.pool.take(name).error(
                "holds a layer's experts, which moejax reads in this format only one by one"
            )
        packed = self._packed(module, columns, transposed)
        if packed.type_name in FLOAT_TYPES:
            self._decoded.append(module)
        return packed

    def report(self) -> None:
        warn_of_activations(self.pool.origin, self._activations)
        if self._decoded:
            warnings.warn(
                f"{self.pool.origin}: {len(self._decoded)} matrices are held as float32, at four times the size, since "
                f"their blocks' width is no multiple of {min(FLOAT8_NAMES)}",
                stacklevel=2,
            )
