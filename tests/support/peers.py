"""transformers, mlx-lm, llama.cpp and the packing libraries, installed apart. One that is missing fails the test."""

import ctypes
import json
import os
import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np

from tests.support.peer_cache import remembered
from tests.support.weights import nmse


def _location(variable):
    assert os.environ.get(variable), f"set {variable} (see docs/testing.md)"
    return Path(os.environ[variable])


def _run(command, stdin=""):
    done = subprocess.run(list(map(str, command)), input=stdin, text=True, errors="replace", capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


@cache
def _packages(python):
    listing = "sorted((each.name, each.version) for each in importlib.metadata.distributions())"
    return _run([python, "-P", "-c", f"import importlib.metadata, sys; print(sys.version, {listing})"])


def _call(environment, peer, function, **arguments):
    python, script = _location(f"MOEJAX_{environment.upper()}_PYTHON"), Path(__file__).with_name(f"{peer}_peer.py")

    def run():
        with tempfile.NamedTemporaryFile() as answer:
            _run([python, "-P", script, function, answer.name], json.dumps(arguments, default=str))
            return json.load(answer)

    return remembered([_packages(python), script.read_text(), function], arguments, run)


transformers, mlx, packers = (partial(_call, peer, peer) for peer in ("transformers", "mlx", "packers"))
media, trl, families = (partial(_call, "transformers", peer) for peer in ("media", "trl", "families"))
newest_llama_cpp = partial(_call, "llama_cpp", "llama_cpp")


def convert_with_llama_cpp(folder, file):
    _call(
        "transformers",
        "llama_cpp",
        "convert",
        source=str(_location("MOEJAX_LLAMA_CPP_SOURCE")),
        folder=folder,
        file=file,
    )


def llama_cpp(program, *arguments):
    return _run([_location("MOEJAX_LLAMA_CPP") / program, *arguments])


def llama_cpp_files():
    """Those that decide what llama-quantize writes."""
    programs = _location("MOEJAX_LLAMA_CPP")
    libraries = [path for name in ("ggml", "llama") for path in sorted(programs.parent.glob(f"lib/lib{name}*"))]
    return [programs / "llama-quantize", *libraries]


def ggml_quantize(values, type_name, importance=None, library=None):
    """By default every column is equally important."""
    kind, (rows, columns) = gguf.GGMLQuantizationType[type_name], values.shape
    quantize = ctypes.CDLL(library or _location("MOEJAX_LLAMA_CPP").parent / "lib/libggml-base.so").ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    data = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(columns, "f4") if importance is None else np.array(importance, "f4")
    assert quantize(kind, values.ctypes.data, data.ctypes.data, 0, rows, columns, importance.ctypes.data) == data.size
    return data


def llama_quantize_types(model, preset, *options):
    """By tensor, what llama-quantize would give it."""
    log = llama_cpp("llama-quantize", "--dry-run", *options, model, preset)
    rows = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .*?type = +(\w+), (.*?)size = [^\n(]*(?:\((\w+)\))?$", log, re.M | re.S)
    return {name: (new or old).upper() for name, old, _, new in rows}


def llama_cpp_log_probabilities(model, text, context, folder, *options):
    """The first chunk's ids, and llama.cpp's log-probabilities at the positions that it scores."""
    (folder / "text").write_text(text)
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    saved = folder / "saved"
    llama_cpp(
        "llama-perplexity",
        "-m",
        model,
        "-f",
        folder / "text",
        "-c",
        context,
        "-b",
        context,
        "--chunks",
        1,
        *exact,
        *options,
        "--kl-divergence-base",
        saved,
    )
    data = saved.read_bytes()
    _, vocabulary, _, *ids = np.frombuffer(data, np.int32, 3 + context, offset=8)
    row = np.dtype([("scale", "f4"), ("offset", "f4"), ("steps", "u2", vocabulary + vocabulary % 2)])
    rows = np.frombuffer(data, row, offset=8 + 4 * (3 + context))
    return ids, rows["scale"][:, None] * rows["steps"][:, :vocabulary] + rows["offset"][:, None]


def distance_from_llama_cpp(lm, path, folder, *options):
    """The median NMSE, over positions, between `lm`'s logits and llama.cpp's from this file."""
    text = "".join(np.random.default_rng(0).choice(list("qwerty uiop,123"), 200))
    ids, want = llama_cpp_log_probabilities(path, text, 64, folder, *options)
    got = np.asarray(lm.logits(ids))[32:-1]
    visible = want > want.max(axis=1, keepdims=True) - 15.9
    centred = [(side - side.mean(axis=1, keepdims=True, where=visible)) * visible for side in (got, want)]
    return np.median(nmse(*centred, axis=-1))
