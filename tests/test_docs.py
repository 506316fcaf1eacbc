"""The manual's examples, each page from top to bottom, and the notebook."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text(encoding="utf-8")


@pytest.mark.hub
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, checkout_environment):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=checkout_environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def printed(cell):
    return "".join(output.get("text", "") for output in cell.get("outputs", ()))


@pytest.mark.hub
def test_the_notebook_runs(tmp_path, checkout_environment):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs" / "tour.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=900).execute(cwd=tmp_path, env=checkout_environment)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 7
    assert any(re.search(r"× 0 .* store .*× 1 .* sea", text, re.DOTALL) for text in map(printed, notebook.cells))
    assert any("wrong_result" in output.get("text", "") for output in outputs)
    assert any("Paris" in output.get("data", {}).get("text/html", "") for output in outputs)


@pytest.fixture
def checkout_environment():
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "platforms"))
    return os.environ | {"PYTHONPATH": paths}
