"""The `moejax` command. Results go to standard output; progress, timings and errors to standard error."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter

from moejax import MoejaxError, __version__
from moejax.cli import compress, generate, measure, plan, run
from moejax.cli.job import Hosts

app = App(
    name="moejax",
    help="Run quantized Qwen3-MoE models in JAX.",
    version=__version__,
    default_parameter=Parameter(negative=()),
)
for command in (
    generate.generate,
    generate.chat,
    measure.inspect,
    measure.perplexity,
    measure.bench,
    measure.check,
    plan.plan,
    compress.imatrix,
    compress.quantize,
    run.run,
    generate.serve,
):
    app.command(command)


def _run(arguments: Sequence[str] | None) -> None:
    """Every command declares `hosts`, and it is acted on here."""
    try:
        command, given, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    except MissingArgumentError as error:
        if error.argument and error.keyword is None:  # its own words suggest that the flag was given
            raise CycloptsError(msg=f"{error.argument.name} is missing") from None
        raise
    if "hosts" not in given.signature.parameters:  # --help and --version, which do not wait for JAX
        command(*given.args, **given.kwargs)
        return
    from moejax.program_cache import keeping_programs

    with given.arguments.get("hosts", Hosts()).joined(), keeping_programs():
        command(*given.args, **given.kwargs)


def main(arguments: Sequence[str] | None = None) -> None:
    gc.set_threshold(100_000)  # importing and tracing make millions of objects, and little garbage
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"moejax: warning: {message}", file=sys.stderr)
            _run(arguments)
        sys.stdout.flush()
    except (MoejaxError, CycloptsError) as error:
        print(f"moejax: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, MoejaxError) else 2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `moejax generate | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
