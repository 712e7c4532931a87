"""What the schemes share, which is also all that a float checkpoint needs."""

from moejax.checkpoints.settings import Settings
from moejax.checkpoints.tensors.pool import TensorPool
from moejax.checkpoints.tensors.stored import StoredTensor
from moejax.checkpoints.tensors.views import Transposed
from moejax.quant.packed import FLOAT_TYPES


class Scheme:
    """In every scheme, a matrix that was left unquantized is plain floats."""

    def __init__(self, pool: TensorPool, settings: Settings) -> None:
        self.pool, self.settings = pool, settings

    def has(self, name: str) -> bool:
        """`name` is that of the float weight, here and below."""
        return name in self.pool

    def floats(self, name: str) -> StoredTensor:
        if (tensor := self.pool.take(name)).type_name not in FLOAT_TYPES:
            raise tensor.error(
                f"has type {tensor.type_name}, where {' or '.join(FLOAT_TYPES)} is needed: "
                f"{self.settings.path.name} names no quantization that has such a tensor"
            )
        return tensor

    def matrices(self, name: str, columns: int, transposed: bool = False) -> StoredTensor:
        """`columns` is how many the settings give it, which packed codes do not reveal."""
        return Transposed.of(self.floats(name)) if transposed else self.floats(name)

    def report(self) -> None:
        """Warns of what was odd but did not stop the loading."""
