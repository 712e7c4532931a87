"""Runs the manual's samples, page by page. A file beats an alias, so small models stand in for the real ones."""

import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import gguf
import pytest

import moejax
from moejax import cli
from moejax.runs.config import read_config
from tests.support import servers
from tests.support.media_files import image_file, picture, sound, sound_file
from tests.support.models import LOPSIDED, write_gguf
from tests.support.multimodal import write_multimodal
from tests.support.tasks import write_tasks

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SMALL = LOPSIDED | {"num_hidden_layers": 1, "moe_intermediate_size": 256, "max_position_embeddings": 8192}
RESULTS = {
    "README": lambda names: names["lm"].generate("a", max_tokens=1).token_ids,
    "tutorial": lambda names: names["final"].config.expert_count == 7 and names["reply"].usage.completion_tokens,
    "loading": lambda names: "Q4_K" in moejax.load("model.gguf").types.values(),
    "generating": lambda names: len(names["replies"]) == 4 and names["found"]["prime"] and names["drafted"].token_ids,
    "serving": lambda names: names["reply"].usage.completion_tokens,
    "inspecting": lambda names: "Layer 0" in Path("routing.html").read_text() and names["figure"].axes,
    "reproducibility": lambda names: len(names["scored"]) > 0,
    "quantizing": lambda names: (
        Path("out.gguf").stat().st_size < Path("granite").stat().st_size / 6
        and "Q6_K" in {t.tensor_type.name for t in gguf.GGUFReader("sized.gguf").tensors}
    ),
    "media": lambda names: names["preference"].any() and names["reply"].usage.prompt_tokens > 60,
    "data": lambda names: (
        moejax.expert_stats(moejax.load("granite"), Path("sample.jsonl")).tokens > 30
        and names["tuned"].history.rows[-1]["tokens"] > 0
    ),
    "clusters": lambda names: list(Path("runs").glob("*/1-save/adapter.gguf")),
    "scaling": lambda names: moejax.load("pruned.gguf").config.expert_count == 3 and names["lm"].mesh.size == 4,
    "runs": lambda names: (
        len(next(Path("runs").glob("*/results.csv")).read_text().splitlines()) > 2 and len(names["results"].rows) == 3
    ),
    "training": lambda names: (
        names["tuned"].history.best["step"] > 0
        and names["preferring"].history.losses[0] == pytest.approx(0.693147)
        and names["briefer"].history.rows[-1]["ratio_gap"] == 0
    ),
    "modules": lambda names: (
        (names["again"].logits([1, 2]) == names["tuned"].logits([1, 2])).all()
        and names["again"].tensors("gain")["layers.0.mlp.gain"] != 1
        and names["parallel"].history.losses[-1] < names["parallel"].history.losses[0]
    ),
    "changing": lambda names: (
        moejax.load("granite", adapter="adapter").trace(names["ids"]).logprobs.sum()
        > names["lm"].trace(names["ids"]).logprobs.sum() + 1
        and names["change"].shape[0] == len(names["ids"])
        and moejax.load("pruned.gguf").config.expert_count == 7
        and names["doubled"].config.expert_count == 20
        and len(names["logits"]) == len(names["ids"])
    ),
}


def samples(page):
    return re.findall("```(\\w+)\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(sample):
    for line in sample.replace("\\\n", "").replace("&&", "\n").replace(".venv/bin/", "").splitlines():
        if words := shlex.split(line, comments=True):
            yield words


def run_command(words, stack):
    """Gives what later samples must say differently."""
    match words:
        case ["moejax", "serve", *arguments, "--port", port]:
            client, _ = stack.enter_context(servers.by_command(*arguments, "--slots", 1, "--context", 128))
            return {f":{port}/": f":{client.base_url.port}/"}
        case ["moejax", *arguments]:
            cli.main(arguments)
        case ["python", "-m", "moejax.harness", *arguments]:
            arguments[arguments.index("--tasks") + 1] = write_tasks(Path.cwd())[0]  # the hub's would be downloaded
            subprocess.run([sys.executable, *words[1:3], *arguments], check=True)
        case ["srun" | "gcloud", *rest]:  # these need a cluster, so only moejax's arguments are read
            own = re.sub(r"\\?\$\S+", "0", " ".join(rest).partition("moejax ")[2])
            cli.app.parse_args(own.split(), exit_on_error=False)
        case _:  # the README's, which .ci/run and `.ci/full install` run
            assert words[:3] in (["python3", "-m", "venv"], ["pip", "install", "-e"], ["pytest", "-n", "2"])
    return {}


@pytest.mark.parametrize(
    "page",  # planning compiles the search of every type
    [
        pytest.param(page, marks=pytest.mark.exhaustive if page in ("quantizing", "tutorial") else pytest.mark.slow)
        for page in PAGES
        if samples(page)
    ],
)
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    shutil.copytree(ROOT / "configs", ".", dirs_exist_ok=True)
    Path("configs").symlink_to(".")  # a config looks for its model beside itself
    Path("235b").symlink_to(write_gguf(Path("granite"), SMALL))
    Path("sample.txt").write_text(PAGES["README"].read_text()[:2100])
    Path("code.txt").write_text(Path(__file__).read_text()[:2100])
    Path("chats.jsonl").write_text('{"text": "Hello"}\n')
    Path("corpus").mkdir()
    Path("corpus/0.jsonl").write_text('{"text": "Hello"}\n' * 20)
    if page == "media":
        moejax.load(write_multimodal(Path("folder"), "omni")).save("omni.gguf")
        Path("photo.jpg").write_bytes(image_file(picture(300, 400), "JPEG"))
        Path("question.wav").write_bytes(sound_file(sound(1)))
    names, changes = {}, {}
    with ExitStack() as stack:
        for language, sample in samples(page):
            for old, new in changes.items():
                sample = sample.replace(old, new)
            if language == "python":
                exec(sample, names)
            elif language == "yaml":
                Path("sample.yaml").write_text(sample)
                assert read_config(Path("sample.yaml")).points
                cli.main(["run", "sample.yaml"])
            elif language == "json":
                Path("sample.jsonl").write_text(sample)
            else:
                for words in commands(sample):
                    changes |= run_command(words, stack)
    assert RESULTS[page](names)


@pytest.mark.parametrize("page", PAGES)
def test_samples_that_cannot_run_here_say_so(page):
    for _, sample in samples(page):
        assert "untested" in sample.lower() or not re.search(r'^(srun|gcloud) |--tasks |load\("(30|235)b', sample, re.M)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_pages_and_headings(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", PAGES[page].read_text()):
        target = (PAGES[page].parent / file if file else PAGES[page]).read_text()
        headings = [re.sub(r"[^\w -]", "", line).replace(" ", "-") for line in re.findall("# (.*)", target.lower())]
        assert not anchor or anchor in headings, f"{file}#{anchor}"
