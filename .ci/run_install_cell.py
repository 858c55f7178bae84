"""Executes the notebooks' install cell in this Python environment, and imports what it installed.

python .ci/run_install_cell.py GIT_URL        as if typed into the form field
python .ci/run_install_cell.py ARCHIVE        as if uploaded, with the form field empty
"""

import pathlib
import sys
import tempfile

import nbclient
import nbformat

NOTEBOOK = pathlib.Path(__file__).parents[1] / "colab" / "tour.ipynb"
UPLOAD_MOCK = """
import sys
from unittest import mock
sys.modules["google.colab"] = mock.Mock(**{{"files.upload.return_value": {{{path!r}: b""}}}})
"""
IMPORT_CHECK = """
import importlib.metadata, jax, dae_jax.model
dae_jax.model.Layer(dae_jax.model.FeatureSpec(2), dae_jax.model.Dense(1)).init(jax.random.key(0))
origin = importlib.metadata.distribution("dae-jax").read_text("direct_url.json")
assert repository.as_uri() in origin, origin
"""


def run_install_cell(source: str) -> None:
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    (install_code,) = (cell.source for cell in cells if "install" in cell.metadata.get("tags", []))
    if pathlib.Path(source).is_file():
        code_cells = [UPLOAD_MOCK.format(path=source), install_code, IMPORT_CHECK]
    else:
        code_cells = [install_code.replace('SOURCE = ""', f"SOURCE = {source!r}"), IMPORT_CHECK]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, code_cells)))
    with tempfile.TemporaryDirectory() as working_directory:
        nbclient.execute(notebook, cwd=working_directory, timeout=900)


if __name__ == "__main__":
    run_install_cell(sys.argv[1])
