"""Writes the samples of the newest formats, from those of version 1: python -m tests.samples.make tests/samples/v2.

The samples of a version that has been released are never made again. They stand for what users have stored.
"""

import sys
from pathlib import Path

import moejax
from tests.support.tiny import Gained

RUN = """\
model: {source: ../v1/saved, backend: cpu}
data: {text: ../v1/text.txt}
steps:
  - finetune: {data: text, steps: 2, lora_rank: 2, targets: [experts], sequence_length: 16, learning_rate: 0.05}
  - evaluate: {data: text, context: 16}
"""


def hide_the_folder(path, home):
    path.write_text(path.read_text().replace(str(home.parent), "/samples"))


def run_folder(home):
    """Its first step holds a fine-tuning's checkpoint."""
    (home / "run.yaml").write_text(RUN)
    moejax.run(home / "run.yaml", [f"output={home / 'run'}"])
    for path in home.glob("run/*/*.png"):
        path.unlink()
    for path in [home / "run/run.json", home / "run/config.yaml"]:
        hide_the_folder(path, home)


def reference_cache(home):
    lm = moejax.load(home / "../v1/saved", backend="reference")
    moejax.compare(lm, lm, home / "../v1/text.txt", context=16, cache=home / "reference_cache")


def adapter(home):
    """With the record of its base."""
    moejax.load(home / "../v1/own_blocks").lora(rank=1, match="attn_k").save_adapter(home / "adapter.gguf")


def custom_modules(home):
    """A saved folder of version 2. Its gain of 1.5 multiplies the logits."""
    own = moejax.load(home / "../v1/saved").swap("^norm$", Gained)
    own.replace({"norm.gain": 1.5}).save(home / "custom_modules")


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    for make in (run_folder, reference_cache, adapter, custom_modules):
        make(folder)
    for path in folder.rglob("commit_success.txt"):
        hide_the_folder(path, folder)
