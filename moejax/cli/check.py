"""The command that tests the kernels on this hardware."""

import json
import math
from dataclasses import asdict
from typing import Literal

from moejax.cli.job import Hosts
from moejax.cli.options import Json
from moejax.errors import MoejaxError

_ROW = "{:<22}{:<18}{:<22}{:>8}{:>11}  {}"


def check(
    *,
    backend: Literal["auto", "reference", "cpu", "gpu", "tpu"] = "auto",
    interpret: bool = False,
    types: str = "",
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Run every kernel against the reference, and time it. Needs no model.

    Args:
        backend: Default: that of the device which JAX finds.
        interpret: Emulate the gpu or tpu kernels on the CPU, at a small size.
        types: Such as Q4_K,Q6_K. Default: all.
    """
    from moejax.kernels.check import TOLERANCE, Result, check_kernels, kernels_to_check

    kernels = kernels_to_check(backend, interpret)
    results: list[Result] = []
    for result in check_kernels(kernels, types.replace(",", " ").split()):
        if not as_json:
            if not results:
                print(_ROW.format("kernel", "type", "backend", "NMSE", "time, us", "share of the limit"))
            time = "" if result.microseconds is None else f"{result.microseconds:,.0f}"
            share = f"{result.share_of_limit:4.0%} of {result.limit}" if result.limit else ""
            verdict = "" if result.passed else "  MISMATCH"
            row = _ROW.format(result.kernel, result.type, result.backend, f"{result.nmse:.0e}", time, share + verdict)
            print(row.rstrip(), flush=True)
        results.append(result)
    if as_json:
        rows = [asdict(result) | ({} if math.isfinite(result.nmse) else {"nmse": None}) for result in results]
        print(json.dumps({"device": kernels.target.device.device_kind, "results": rows}))
    if failed := [f"{result.kernel} on {result.type}" for result in results if not result.passed]:
        raise MoejaxError(
            f"{len(failed)} of {len(results)} results are further from the reference than {TOLERANCE:g}, "
            f"such as {failed[0]}"
        )
