"""What unpacking each format costs in an H100's machine code, from the compiler alone.

python -m benchmarks.instruction_counts [TYPE ...]

Needs the `cuda` and `test` extras, and the package nvidia-cuda-nvdisasm.
"""

import re

import cyclopts

from tests.support.absent_devices import compile_for
from tests.support.weights import DISTINCT

_THREADS, _WEIGHTS_IN_A_PRODUCT = 128, 64 * 16


def sass_per_weight(listing: str) -> float:
    """The instructions that a thread runs in the longest loop, over the weights that it unpacks in one turn."""
    jumps = re.findall(r"/\*([0-9a-f]+)\*/.* BRA .*`\((\S+)\)", listing)
    labels = dict(re.findall(r"^(\S+):\n\s+/\*([0-9a-f]+)\*/", listing, re.MULTILINE))
    loops = [range(int(labels[label], 16), int(at, 16) + 16, 16) for at, label in jumps]
    products = [int(at, 16) for at in re.findall(r"/\*([0-9a-f]+)\*/.* HGMMA", listing)]
    loop = min((loop for loop in loops if all(at in loop for at in products)), key=len)
    return len(loop) * _THREADS / (len(products) * _WEIGHTS_IN_A_PRODUCT)


def main(*types: str) -> None:
    cases = [f"product:{name}:4" for name in types or DISTINCT]
    print("| Format | H100 instructions per weight |\n|---|---|")
    for case, (log, *_) in compile_for("h100", "30b", cases, MOSAIC_GPU_DUMP_SASS="1").items():
        print(f"| {case.split(':')[1]} | {sass_per_weight(log):.1f} |")


if __name__ == "__main__":
    cyclopts.run(main)
