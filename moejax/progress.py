"""Progress bars, for a person who is watching: in a terminal or a notebook, and never in a log."""

import sys
import warnings
from importlib import import_module
from typing import Any

from tqdm import tqdm


def progress(iterable: Any = None, desc: str | None = None, **options: Any) -> tqdm:
    """It is gone once it is done. `options` are tqdm's."""
    if type(sys.stdout).__module__.startswith("ipykernel"):
        # As text on one line, and only for long work: each of tqdm's widgets would leave a gap in the notebook.
        options |= {"file": sys.stdout, "position": 0, "delay": 2, "mininterval": 0.5, "disable": False}
    options.setdefault("disable", None)  # which tqdm takes to mean: unless this is a terminal
    return tqdm(iterable, desc, leave=False, **options)


# The hub's client imports this. In a notebook without widgets it would warn, though its bars then work well as text.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")
    import_module("tqdm.auto")
