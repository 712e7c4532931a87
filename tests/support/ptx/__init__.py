"""An emulator of PTX, NVIDIA's virtual machine code, written from its manual (the PTX ISA).

It knows the instructions that our kernels compile to, and refuses any other. Beside results it checks bounds,
alignment and synchronisation. It knows nothing of speed, nor of what ptxas then makes of the code.

    program.py       reads the text
    host.py          finds the launch's grid and parameters in the compiler's host code
    machine.py       holds the registers, and decides which threads run next
    memory.py        global and shared memory, and their checks
    arithmetic.py, transfers.py, tensor_cores.py     the instructions
"""

from tests.support.ptx import arithmetic, tensor_cores, transfers  # noqa: F401  (they register their instructions)
from tests.support.ptx.machine import run_kernel
from tests.support.ptx.program import Fault

__all__ = ["Fault", "run_kernel"]
