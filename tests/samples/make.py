"""Writes the samples of a later version of the formats: python -m tests.samples.make tests/samples/v3.

The samples of a version that has been released are never made again. They stand for what users have stored.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path

import moejax
from tests.support.families import CONFIGS, random_model
from tests.support.tiny import Gained

IDS = list(range(20))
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


def streamed_training(home):
    """Stopped after two steps of four. `losses.json` has all four, from a training that never stopped."""
    (home / "streamed").mkdir()
    for name in "ab":
        (home / f"streamed/{name}.jsonl").write_text("".join(f'{{"text": "{name} {n * 7}"}}\n' for n in range(40)))
    (home / "streamed/losses.json").write_text(json.dumps(train_on_a_stream(home).losses))
    train_on_a_stream(
        home, checkpoint_dir=home / "streamed/checkpoints", callback=lambda row: row["step"] < 2 or row.stop()
    )


def train_on_a_stream(home, **options):
    stream = moejax.Stream({home / "streamed/a.jsonl": 2, home / "streamed/b.jsonl": 1})
    settings = {"lora_rank": 2, "targets": ["experts"], "sequence_length": 16, "batch_size": 2, "learning_rate": 0.05}
    return moejax.finetune(
        moejax.load(home / "../v1/saved", backend="reference"), stream, steps=4, **settings, **options
    ).history


def other_families(home):
    """Saved folders of version 3. `logits.json` has the first logits after the last of `IDS`."""
    found = {}
    for name in ("qwen4exp", "gpt-oss", "deepseek2"):
        random_model(replace(CONFIGS[name], hidden_size=32)).save(source := home / "floats.gguf")
        moejax.load(source, quantize="Q4_0").save(home / name)
        found[name] = moejax.load(home / name, backend="reference").logits(IDS)[-1, :16].tolist()
        source.unlink()
    (home / "logits.json").write_text(json.dumps(found))


MAKERS = {"v2": (run_folder, reference_cache, adapter, custom_modules, streamed_training), "v3": (other_families,)}

if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    for make in MAKERS[folder.name]:
        make(folder)
    for path in folder.rglob("commit_success.txt"):
        hide_the_folder(path, folder)
