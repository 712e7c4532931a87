"""Calibrated files of Granite beside llama-quantize's of the same size, both scored by llama.cpp.

python -m benchmarks.calibration compare FOLDER --wikitext DATA [--plot docs/calibration.svg]
python -m benchmarks.calibration layer FOLDER

The first takes about two hours on two cores, and resumes. MOEJAX_LLAMA_CPP names a llama.cpp compiled for this CPU.
The second times one layer of the 30B shape.
"""

import json
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cyclopts
import numpy as np

import moejax
from benchmarks.calibration_peer import KINDS, baseline, floats, imatrix, score, write_texts
from moejax.api import quantizing
from moejax.compress import calibrated
from tests.support.models import QWEN3_30B, write_gguf

app = cyclopts.App()
_PRESETS = "IQ2_XXS", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"
_DISSECTED = _PRESETS[1:4]


@contextmanager
def measuring_once() -> Iterator[None]:
    """What is measured on the float model is the same for every size. Granite's covariances take 4 GB."""
    pass_layer, measure_costs, known = calibrated.pass_layer, quantizing.measure_costs, {}

    def once(key: object, compute: Callable[[], Any]) -> Any:
        return known[key] if key in known else known.setdefault(key, compute())

    with (
        patch.object(calibrated, "pass_layer", lambda *all: once(all[1], lambda: list(pass_layer(*all)))),
        patch.object(quantizing, "measure_costs", lambda *all: once("costs", lambda: measure_costs(*all))),
    ):
        yield


def ours(folder: Path, preset: str, method: str = "both", kinds: tuple[str, ...] = KINDS) -> dict:
    model = folder / f"{method}-{preset}-{'-'.join(kinds)}.gguf"
    if model.with_suffix(".json").exists():
        return json.loads(model.with_suffix(".json").read_text())
    texts, size = [folder / f"calibration-{kind}.txt" for kind in kinds], baseline(folder, preset, kinds)["bytes"]
    if method == "compensation":
        moejax.quantize(floats(folder), model, preset, calibration=texts)
    else:
        plan = moejax.quantize(floats(folder), model, size=size, calibration=texts, dry_run=method == "types")
        if method == "types":
            moejax.quantize(floats(folder), model, types=plan.types, imatrix=imatrix(folder, kinds))
    return score(folder, model)


def _row(label: str, theirs: dict, *found: dict) -> str:
    gains = [" / ".join(f"{each[kind][0] / theirs[kind][0] - 1:+.0%}" for kind in KINDS) for each in found]
    ends = [
        f"{each['bytes'] / 1e6:,.1f} | {each['prose'][0]:.4f} / {each['code'][0]:.4f}" for each in (theirs, found[0])
    ]
    return f"| {' | '.join([label, *ends, *gains])} |"


def _plot(path: Path, lines: dict[str, list[dict]], weights: int) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "moejax"}
    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for colour, (label, files) in enumerate(lines.items()):
        for kind, style in zip(KINDS, ("o-", "s--"), strict=True):
            points = np.transpose([(file["bytes"] / 1e6, file[kind][0]) for file in files])
            axes.plot(*points, style, color=f"C{colour}", markersize=4, label=f"{label}, {kind}")
    for preset, file in zip(_PRESETS, lines["llama-quantize"], strict=True):
        axes.annotate(preset, (file["bytes"] / 1e6, file["prose"][0]), (3, 5), textcoords="offset points", size=8)
    axes.set(xlabel="MB", ylabel="KL divergence from BF16", yscale="log", xmargin=0.07)
    axes.secondary_xaxis(
        "top", (lambda mb: mb * 8e6 / weights, lambda bits: bits * weights / 8e6), xlabel="bits per weight"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


@app.command
def compare(folder: Path, *, wikitext: Path, plot: Path | None = None) -> None:
    folder.mkdir(exist_ok=True)
    write_texts(folder, wikitext)
    with measuring_once():
        for preset in _PRESETS:
            methods = ["both", *(["compensation", "types"] if preset in _DISSECTED else [])]
            print(_row(preset, baseline(folder, preset), *(ours(folder, preset, each) for each in methods)), flush=True)
    prose = KINDS[:1]
    print(_row("Q3_K_M, prose alone", baseline(folder, "Q3_K_M", prose), ours(folder, "Q3_K_M", kinds=prose)))
    if plot:
        arms = {"moejax": ours, "llama-quantize": baseline}
        lines = {label: [arm(folder, preset) for preset in _PRESETS] for label, arm in arms.items()}
        _plot(plot, lines, floats(folder).stat().st_size // 2)


@app.command
def layer(folder: Path, size: str = "900MB") -> None:
    """Two layers, of random weights. The first layer pays for compiling, so the second is timed."""
    config = QWEN3_30B | {"num_hidden_layers": 2}
    if not (source := folder / "30B-two-layers.gguf").exists():
        write_gguf(source, config, "BF16")
    ids, times = np.random.default_rng(0).integers(0, config["vocab_size"], quantizing.CALIBRATION_TOKENS), {}
    read = quantizing.CalibrationPass.read

    def timed_read(text_pass: quantizing.CalibrationPass, layer: int | None, *rest: str) -> dict:
        times[len(times), layer] = time.perf_counter()
        return read(text_pass, layer, *rest)

    with patch.object(quantizing.CalibrationPass, "read", timed_read):
        print(moejax.quantize(source, folder / "30B-quantized.gguf", size=size, calibration=ids))
    for (_, at), seconds in zip(times, np.diff([*times.values(), time.perf_counter()]), strict=True):
        print(f"layer {at}: {seconds:.1f} s")
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")


if __name__ == "__main__":
    app()
