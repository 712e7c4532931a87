from pathlib import Path

import pytest

import moejax
from moejax.runs.config import as_yaml, read_config
from moejax.runs.layout import lay_out
from moejax.runs.running import dry_run

SHIPPED = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
CLEAN = """\
model: {source: granite}
data:
  train: text.txt
steps:
  - stats: {data: train}
  - prune: {fraction: 0.25}
  - finetune:
      data: train
      learning_rate: 0.0001
  - save: {}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text.encode())
        return read_config(tmp_path / "config.yaml", overrides)

    return read


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_config_is_valid_and_resolves_to_itself(read, path):
    config = read_config(path)
    assert len(dry_run(config)) == len(config.points)
    assert read(as_yaml(config.resolved())).points == config.points


def test_yaml_as_people_type_it_reads_the_same(read):
    typed = "\ufeff---\n" + CLEAN.replace("0.0001", "1e-4  # small").replace("save: {}", "save").replace(
        "\n", " \r\n\r\n"
    )
    assert read(typed).points == read(CLEAN).points
    assert read(typed).folder == read(CLEAN).folder


def test_overrides_and_a_grid(read, tmp_path):
    sweep = "sweep:\n  steps.prune.fraction: [0.1, 0.2]\n  steps.finetune.learning_rate: [1e-3, 1e-4]\n"
    config = read(CLEAN + sweep, "model.quantize=Q8_0", "steps.2.finetune.steps=7", "mesh.expert=2")
    assert [list(point.swept.values()) for point in config.points] == [
        [0.1, 1e-3],
        [0.1, 1e-4],
        [0.2, 1e-3],
        [0.2, 1e-4],
    ]
    last = config.points[-1].experiment
    assert (last.model.quantize, last.mesh, last.data) == ("Q8_0", {"expert": 2}, {"train": str(tmp_path / "text.txt")})
    assert (last.steps[1].prune.fraction, last.steps[2].finetune.steps) == (0.2, 7)
    assert lay_out(config.points).points[3].steps == [
        "0-stats-point0",
        "1-prune-point2",
        "2-finetune-point3",
        "3-save-point3",
    ]
    assert len(read(CLEAN + sweep, "steps.prune.fraction=0.5").points) == 2
    assert len(read(CLEAN, "sweep.model.dtype=[float32, bfloat16]").points) == 2
    with pytest.raises(moejax.MoejaxError, match="the sweep overwrites"):
        read(CLEAN + sweep, "steps.1.prune.fraction=0.5")


LAUGHS = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rat", "line 9: in steps.2.finetune, .* did you mean 'learning_rate'"),
        ("model:", "modle:", "line 1: .* did you mean 'model'"),
        ("- save", "- sav", "line 10: .* did you mean 'save'"),
        ("{source: granite}", "{init: {router: {scorng: x}}}", "did you mean 'scoring'"),
        ("0.0001", "fast", "line 9: steps.2.finetune.learning_rate is 'fast'"),
        ("0.0001", "-1", "learning_rate must be a number from 0"),
        ("save: {}", "merge: {quantize: Q4_X}", "the preset 'Q4_X' is not supported"),
        ("0.25", "25", "line 6: steps.1.prune.fraction is 25"),
        ("{data: train}", "{data: trian}", "did you mean 'train'"),
        ("  - stats: {data: train}\n", "", "needs a stats step"),
        ("      data: train\n", "", "steps.2.finetune.data is missing"),
        ("  - save: {}", "    save: {}", "a step names one kind"),
        ("  train", "\ttrain", "line 3: .*not tabs"),
        ("model:", "version:\xa01\nmodel:", "line 1 has a no-break space"),
        ("steps:", "data: {}\nsteps:", "line 4: the key 'data' appears twice"),
        ("granite", "!!python/name:os.system x", "line 1: could not determine a constructor"),
        ("model:", "version: 2\nmodel:", "version is 2"),
        ("model:", f"{LAUGHS}model:", "over the limit"),
        ("granite", "[" * 5000, "not valid YAML"),
        ("0.25", "!!int [1]", "not valid YAML"),
        ("0.25", "!!float ''", "not valid YAML"),
        ("model:", f"sweep: {{a: {[0] * 40}, b: {[0] * 40}}}\nmodel:", "1,600 points"),
        ("model:", "sweep: {output: [a, b]}\nmodel:", "output cannot be swept"),
        (CLEAN, "", "is not a config"),
    ],
    ids=lambda text: text[:16],
)
def test_mistakes(read, old, new, message):
    with pytest.raises(moejax.MoejaxError, match=f"config.yaml.*{message}"):
        read(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("override", "message"),
    [("steps", "KEY=VALUE"), ("steps.9.save=1", "there is no 9"), ("model.sorce=a", "did you mean 'source'")],
)
def test_bad_overrides(read, override, message):
    with pytest.raises(moejax.MoejaxError, match=message):
        read(CLEAN, override)


@pytest.mark.parametrize("version", ["1", '"1"', "'1'", "1.0"])
def test_the_version_may_be_in_quotes(read, version):
    assert read(f"version: {version}\n{CLEAN}").described() == read(CLEAN).described()
