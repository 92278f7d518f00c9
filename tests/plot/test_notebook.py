"""Figures and progress bars in a real Jupyter kernel, on the loopback interface."""

import os
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("ipykernel")
nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

pytestmark = pytest.mark.slow

CELLS = {
    "imports": """
import time, warnings
from sklearn.datasets import load_iris
from gpusmo import SVC, plot
from gpusmo.training.progress import Progress
warnings.simplefilter("always")
X, y = load_iris(return_X_y=True)
""",
    "fit": """
with plot.record_gaps() as history:
    model = SVC(verbose=True, device="cpu").fit(X, y)
""",
    "panels": "plot.plot_gaps(history)\nplot.plot_confusion(y, y);",
    "report": "plot.plot_report(model, X, y, history, rows='training');",
    "file": "plot.save_report('report.png', model, X, y, history)",
    "slow fit": """
with Progress(True) as progress:
    report = progress.create_reporter(2)
    report(1, 0.5)
    time.sleep(1)
    report(1, 0.0)
""",
}


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """The final outputs of each cell, and the text of every intermediate update."""
    cells = [nbformat.v4.new_code_cell(code) for code in CELLS.values()]
    updates = []

    class Client(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, *arguments)

    directory = str(tmp_path_factory.mktemp("notebook"))
    env = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    env |= {"IPYTHONDIR": directory, "PYTHONPATH": str(Path(__file__).parents[2])}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    Client(nbformat.v4.new_notebook(cells=cells), timeout=300).execute(cwd=directory, env=env)
    return dict(zip(CELLS, (cell.outputs for cell in cells), strict=True)), updates


@pytest.mark.parametrize(("cell", "count"), [("panels", 2), ("report", 1), ("file", 0)])
def test_each_figure_shows_once(notebook, cell, count):
    assert ["image/png" in output.get("data", {}) for output in notebook[0][cell]] == [True] * count


def test_progress_is_one_output_and_no_warning(notebook):
    (output,) = notebook[0]["fit"]
    assert "3/3" in output.data["text/html"]


def test_progress_moves_while_a_fit_runs(notebook):
    outputs, updates = notebook
    assert any("1/2" in text for text in updates)
    assert ["2/2" in output.data["text/plain"] for output in outputs["slow fit"]] == [True]
