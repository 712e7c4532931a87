"""Arranging devices along the `data` and `expert` axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from moejax.errors import MoejaxError, require_integer, require_one_of

AXES = DATA, EXPERT = "data", "expert"
MAX_DEVICES = 1 << 16


def axis_sizes(sizes: Mapping[str, int]) -> tuple[int, int]:
    """Of `data` and `expert`. One that is left out has size 1."""
    if not isinstance(sizes, Mapping):
        raise MoejaxError(f'a mesh is a table such as {{"data": 1, "expert": 4}}, not {sizes!r:.60}')
    for axis, size in sizes.items():
        require_one_of("the mesh axis", axis, AXES)
        require_integer(f"the size of the mesh's {axis} axis", size, 1, MAX_DEVICES)
    return int(sizes.get(DATA, 1)), int(sizes.get(EXPERT, 1))


def compile_alike(devices: Sequence[Any]) -> None:
    """Keeps Python's call stack out of programs that CPUs of several processes run together.

    XLA tags their messages with a hash of the program, source locations included (seen in JAX 0.12.1). Processes that
    reached it by different calls, or from different folders, would wait for each other's tags until Gloo times out.
    """
    if devices[0].platform == "cpu" and len({device.process_index for device in devices}) > 1:
        jax.config.update("jax_traceback_in_locations_limit", 0)


def make_mesh(sizes: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    """Of the first so many devices. `expert` is the inner axis, so its exchanges stay on a host if they can."""
    data, expert = axis_sizes(sizes)
    name, needed = f"the mesh data={data}, expert={expert}", data * expert
    if needed > len(devices):
        platform = devices[0].platform
        advice = f"; JAX_NUM_CPU_DEVICES={needed} makes virtual ones" if platform == "cpu" else ""
        raise MoejaxError(f"{name} needs {needed} devices, and JAX finds {len(devices)} ({platform}){advice}")
    if idle := {d.process_index for d in devices} - {d.process_index for d in devices[:needed]}:
        raise MoejaxError(f"{name} takes {needed} of {len(devices)} devices, which leaves process {min(idle)} none")
    compile_alike(devices)
    return Mesh(np.array(devices[:needed]).reshape(data, expert), AXES)
