"""The command that tests the kernels on this hardware."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from moejax.cli.job import Hosts
from moejax.cli.options import Json
from moejax.errors import BackendError, MoejaxError
from moejax.paths import local_path

_ROW = "{:<22}{:<18}{:<22}{:>8}{:>11}  {}"


def check(
    *,
    backend: Literal["auto", "reference", "cpu", "gpu", "tpu"] = "auto",
    interpret: bool = False,
    types: str = "",
    report: Path | None = None,
    as_json: Json = False,
    hosts: Hosts = Hosts(),
) -> None:
    """Run every kernel against the reference, and time it. Needs no model.

    Args:
        backend: Default: that of the device which JAX finds.
        interpret: Emulate the gpu or tpu kernels on the CPU, at a small size.
        types: Such as Q4_K,Q6_K. Default: all.
        report: Also time the 30B shape and other tile sizes, and write it all to this JSON file, as for a bug report.
            After 7.5 minutes, tile sizes and the less usual types are skipped.
    """
    from moejax.inference.report import Report, report_refusal
    from moejax.kernels.check.running import Checker, Result, chosen_types

    report = report and local_path(report)
    names = chosen_types(types.replace(",", " ").split())
    try:
        checker = Checker(backend, interpret)
    except BackendError as error:
        if report:
            report_refusal(report, error)
        raise
    results: list[Result] = []

    def announce(result: Result) -> None:
        if not as_json:
            if not results:
                print(_ROW.format("kernel", "type", "backend", "NMSE", "time, us", "share of the limit"))
            error = "" if result.nmse is None else f"{result.nmse:.0e}"
            time = "" if result.microseconds is None else f"{result.microseconds:,.0f}"
            share = f"{result.share_of_limit:4.0%} of {result.limit}" if result.limit else ""
            verdict = "" if result.passed else "  FAILED"
            print(
                _ROW.format(result.kernel, result.type, result.backend, error, time, share + verdict).rstrip(),
                flush=True,
            )
        results.append(result)

    errors = {}
    if report is None:
        for each in checker.checks(names):
            announce(checker.run(each))
    else:
        (written := Report(checker, report, announce)).write(names)
        errors, skipped = written.facts["errors"], len(written.facts["skipped"])
        unfinished = f"; there was no time for {skipped} steps" if skipped else ""
        print(f"Wrote {report}{unfinished}", file=sys.stderr)
    if as_json:
        print(json.dumps({"device": checker.target.device.device_kind, "results": list(map(asdict, results))}))
    failures = {f"{result.kernel} on {result.type}": result.fault for result in results if result.fault} | errors
    if failures:
        name, cause = next(iter(failures.items()))
        raise MoejaxError(f"{len(failures)} of the checks failed, such as {name}: {cause.splitlines()[0]}")
