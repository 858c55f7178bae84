import pathlib
import re

import nbclient
import nbformat
import pytest

ROOT = pathlib.Path(__file__).parents[1]
SMALL_RUN_PARAMETERS = (
    f'DATA = "digits"; HIDDEN = WIDTH = 8; EPOCHS = SEEDS = 2; repository = {str(ROOT)!r}'
)
NOTEBOOK_NAMES = ["tour", "mnist_sweep", "stacks_and_tables", "denoising", "ablation"]


def read_notebook(name):
    return nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)


def find_cell(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", []))
    return cell


def test_notebooks_share_one_install_cell():
    """Checks that the install cell has the same source in every notebook.

    This test does not execute the cell; `.ci/run_install_cell.py` does.
    """
    assert len({find_cell(read_notebook(name), "install").source for name in NOTEBOOK_NAMES}) == 1


def test_ablation_notebook_has_fewer_than_25_lines_of_code():
    notebook = read_notebook("ablation")
    notebook.cells.remove(find_cell(notebook, "install"))
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    assert sum(len(source.splitlines()) for source in sources) < 25


def assert_latex_has_paired_intervals(latex):
    assert r"\begin{tabular}" in latex and latex.rstrip().endswith(r"\end{tabular}")
    assert latex.count("& baseline &") == 2
    pattern = r"& (\w+) & \$(\d+)\$ & .* & \$[-+][\d.]+ \\pm [\d.]+\$ &"
    expected = [(distance, lam) for distance in ("kl", "manhattan") for lam in ("10", "3", "1")]
    assert re.findall(pattern, latex) == 2 * expected


@pytest.mark.parametrize("name", NOTEBOOK_NAMES)
@pytest.mark.slow
def test_notebook_executes_all_cells(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = read_notebook(name)
    find_cell(notebook, "install").source = "%matplotlib inline"
    find_cell(notebook, "parameters").source += f"\n{SMALL_RUN_PARAMETERS}"
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    if name == "ablation":
        assert "<table>" in find_cell(notebook, "html").outputs[0].data["text/html"]
        assert_latex_has_paired_intervals(find_cell(notebook, "latex").outputs[0].text)
    last_output = notebook.cells[-1].outputs[-1]
    assert (
        "Accuracy" in last_output.text
        if name == "stacks_and_tables"
        else "image/png" in last_output.data
    )
