from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.models import LOPSIDED, write_gguf

NOTEBOOKS = sorted((Path(__file__).parents[1] / "experiments").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.exhaustive] * (path.stem != "routing")) for path in NOTEBOOKS],
)
def test_it_runs_on_a_small_model_and_draws(path, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", LOPSIDED | {"num_hidden_layers": 1, "moe_intermediate_size": 64})
    notebook = nbformat.read(path, 4)
    settings = next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    settings.source += f"\nMODEL, STEPS = {str(model)!r}, 2"
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", []))
