"""Times every feature on Granite, cold and warm and at three sizes, beside its limit.

    python -m benchmarks.survey FOLDER [NAME ...] [--no-large]

FOLDER gets 5 GB of models, which later runs use again. A name is the start of a row's name, such as "save" or "server".
Cold is the first call in a new process with no compiled programs on disk, and warm is the second, or if brief the
best of three. A command or a config is a whole process each time.
A cell has the size, the seconds cold and warm, and the warm time over the limit.
`cpu_speed formats` and `quantizer` time each format beside llama.cpp.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import cyclopts

from benchmarks.survey_features import FEATURES, LIST_OF_WORDS, Bench, Job, seconds_of
from tests.support.servers import client_of

app = cyclopts.App()
_BRIEF_SECONDS = 3  # a quicker call is timed thrice, since one hiccup would double it


def _cell(size: int, job: Job) -> str:
    cold, warm = (seconds_of(job.run) for _ in range(2))
    if warm < _BRIEF_SECONDS:
        warm = min(warm, *(seconds_of(job.run) for _ in range(2)))
    return f"{size:,}: " * (size > 1) + f"{cold:.3g}, {warm:.3g} ({warm / job.limit():.1f})"


def _print_row(name: str, cells: list[str]) -> None:
    print(f"| {' | '.join([name, *cells, '', ''][:4])} |", flush=True)


@contextmanager
def _cold(bench: Bench) -> Iterator[None]:
    """Processes that start within it find no compiled programs."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        yield
    shutil.rmtree(bench.folder / "scratch", ignore_errors=True)


@app.command(show=False)
def one(folder: Path, name: str, size: int) -> None:
    print(_cell(size, FEATURES[name][0](Bench(folder), size)))


def _moejax(*arguments: Any) -> None:
    subprocess.run([sys.executable, "-m", "moejax", *map(str, arguments)], check=True, capture_output=True)


def _text_file(bench: Bench, tokens: int) -> Path:
    (path := bench.output(".txt")).write_text(bench.text(tokens))
    return path


def _command_generate(bench: Bench, tokens: int) -> Job:
    flags = "--raw", "--prompt", "1, 2, 3, 4, 5,", "--temperature", 0, "--draft", "none", "--max-tokens", tokens
    return Job(
        partial(_moejax, "generate", bench.model_file, *flags), lambda: bench.starting() + bench.decoding(tokens)
    )


def _command_perplexity(bench: Bench, tokens: int) -> Job:
    flags = "--text", _text_file(bench, tokens + 8), "--context", min(504, tokens)
    return Job(
        partial(_moejax, "perplexity", bench.model_file, *flags),
        lambda: bench.starting() + bench.in_chunks(tokens, 0.5),
    )


def _command_quantize(bench: Bench, _: int) -> Job:
    """Beside llama-quantize, from the folder in MOEJAX_LLAMA_CPP."""
    source, peer = bench.folder / "shallow.gguf", Path(os.environ["MOEJAX_LLAMA_CPP"], "llama-quantize")
    in_peer = partial(subprocess.run, [peer, source, bench.output(".gguf"), "Q4_K_M"], check=True, capture_output=True)
    return Job(lambda: _moejax("quantize", source, bench.output(".gguf"), "Q4_K_M"), lambda: seconds_of(in_peer))


def _config(bench: Bench, tokens: int) -> Job:
    on_text = {"data": "text", "context": min(504, tokens)}
    config = {
        "model": {"source": str(bench.model_file)},
        "data": {"text": str(_text_file(bench, tokens + 8))},
        "steps": [{"stats": on_text}, {"prune": {"by": "reap", "fraction": 0.25}}, {"evaluate": on_text}],
    }
    (path := bench.output(".yaml")).write_text(json.dumps(config))
    return Job(
        lambda: _moejax("run", path, f"output={bench.output()}"),
        lambda: bench.starting() + bench.in_chunks(tokens) + bench.in_chunks(tokens, 0.5),
    )


@contextmanager
def _serving(bench: Bench) -> Iterator[Any]:
    command = [sys.executable, "-m", "moejax", "serve", str(bench.model_file), "--draft", "none", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = server.stderr and re.search(r"http://\S+/v1", server.stderr.readline())
            assert address, "the server did not start"
            with client_of(address[0]) as client:
                assert client.completions  # which imports most of the client, and that is not to be timed
                yield client
        finally:
            server.terminate()


def _request(client: Any, bench: Bench, tokens: int, prompt: str = "Words:", **fields: Any) -> Job:
    ask = partial(client.completions.create, model="any", prompt=prompt, max_tokens=tokens, seed=0, extra_body=fields)
    return Job(ask, lambda: bench.decoding(tokens, fields.get("n", 1)))


_PROCESSES: dict[str, tuple[Callable[[Bench, int], Job], tuple[int, ...]]] = {
    "command: generate": (_command_generate, FEATURES["decode"][1]),
    "command: perplexity": (_command_perplexity, FEATURES["compare"][1]),
    "command: quantize": (_command_quantize, (1,)),
    "config: measure, prune, evaluate": (_config, FEATURES["compare"][1]),
}
_REQUESTS = {
    "server: decode": {"ignore_eos": True},
    "server: decode 16": {"ignore_eos": True, "n": 16},
    "server: decode 16, shared prompt": {"ignore_eos": True, "n": 16, "prompt": "Words: " * 40},
    "server: schema": {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": LIST_OF_WORDS}}
    },
}


@app.default
def main(folder: Path, *names: str, large: bool = True) -> None:
    def chosen(table: dict[str, Any]) -> list[str]:
        return [name for name in table if name.startswith(names or "")]

    folder.mkdir(parents=True, exist_ok=True)
    bench, sizes = Bench(folder.resolve()), slice(None if large else 2)
    bench.prepare()
    print("| Feature | Small | Usual | Ten times that |\n|---|---|---|---|", flush=True)

    def in_new_process(name: str, size: int) -> str:
        with _cold(bench):
            command = [sys.executable, "-m", "benchmarks.survey", "one", str(folder), name, str(size)]
            return subprocess.check_output(command, text=True).strip()

    def of_processes(name: str, size: int) -> str:
        with _cold(bench):
            return _cell(size, _PROCESSES[name][0](bench, size))

    for table, cell in [(FEATURES, in_new_process), (_PROCESSES, of_processes)]:
        for name in chosen(table):
            _print_row(name, [cell(name, size) for size in table[name][1][sizes]])
    if chosen(_REQUESTS):
        with _cold(bench), _serving(bench) as client:
            for name in chosen(_REQUESTS):
                request = partial(_request, client, bench, **_REQUESTS[name])
                _print_row(name, [_cell(size, request(size)) for size in FEATURES["decode"][1][sizes]])


if __name__ == "__main__":
    app()
