"""What unpacking each format costs in an H100's machine code, from the compiler alone.

python -m benchmarks.instruction_counts [TYPE ...]

Needs the `cuda` and `test` extras, and the package nvidia-cuda-nvdisasm.
"""

import re

import cyclopts

from tests.support.absent_devices import compile_for
from tests.support.weights import DISTINCT

_THREADS = 128
# By column: the operation, its tokens, and the weights that one of its tensor-core instructions takes.
_KERNELS = {
    "Decoding": ("product", 4, 64 * 16),
    "Prefill": ("product", 2048, 64 * 16),
    "`input_gradient`": ("input_gradient", 2048, 16 * 128),
}


def sass_per_weight(listing: str, weights_in_a_product: int) -> float:
    """The instructions that a thread runs in the longest loop, over the weights that it unpacks in one turn."""
    jumps = re.findall(r"/\*([0-9a-f]+)\*/.* BRA .*`\((\S+)\)", listing)
    labels = dict(re.findall(r"^(\S+):\n\s+/\*([0-9a-f]+)\*/", listing, re.MULTILINE))
    loops = [range(int(labels[label], 16), int(at, 16) + 16, 16) for at, label in jumps]
    products = [int(at, 16) for at in re.findall(r"/\*([0-9a-f]+)\*/.* HGMMA", listing)]
    loop = min((loop for loop in loops if all(at in loop for at in products)), key=len)
    return len(loop) * _THREADS / (len(products) * weights_in_a_product)


def main(*types: str) -> None:
    print("| Format |", " | ".join(_KERNELS), "|\n|---|" + "---|" * len(_KERNELS))
    for name in types or DISTINCT:
        sizes = {f"{operation}:{name}:{tokens}": weights for operation, tokens, weights in _KERNELS.values()}
        compiled = compile_for("h100", "30b", list(sizes), MOSAIC_GPU_DUMP_SASS="1")
        counts = (f"{sass_per_weight(compiled[case].log, weights):.1f}" for case, weights in sizes.items())
        print(f"| {name} |", " | ".join(counts), "|", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
