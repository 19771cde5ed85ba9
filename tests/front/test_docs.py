"""The manual's examples and the notebook run, and its links lead somewhere."""

import inspect
import os
import re

import pytest

import ortgpu_helpers as oh
from ortgpu_helpers.device import nvrtc
from tests.support import ROOT, succeeds

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_a_page_s_examples_run(page, tmp_path):
    code = examples(page)
    if "ORT_INCLUDE" in code and "ORT_INCLUDE" not in os.environ:
        pytest.skip("ORT_INCLUDE does not name ONNX Runtime's headers")
    if "compile_model" in code and not nvrtc.available():
        pytest.skip("NVRTC is not installed")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text(code, "utf-8")
    succeeds("import os, runpy; os.chdir(sys.argv[1]); runpy.run_path('page.py')", tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


REFERENCE = " ".join((ROOT / "docs/reference.md").read_text("utf-8").split())


@pytest.mark.parametrize(("prefix", "module"), [("oh", oh), ("oh.raw", oh.raw)])
def test_the_reference_has_every_public_signature(prefix, module):
    for name in set(module.__all__) - {"raw", "FallbackWarning"}:
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        assert f"{prefix}.{name}{bare}".replace("'", '"') in REFERENCE


def test_the_reference_has_every_environment_variable():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "ortgpu_helpers").rglob("*.py"))
    names = re.findall(r'(?:environ\.\w+\(|_VARIABLE = )"([A-Z_]+)"', source)
    assert "CXX" in names
    assert [name for name in names if name != "PATH" and f"`{name}`" not in REFERENCE] == []


def test_the_notebook_runs_with_every_cell_twice(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    cells = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in cells for _ in range(2)]
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    shown = {
        kind for cell in notebook.cells for out in cell.outputs for kind in out.get("data", {})
    }
    assert {"text/html", "image/png"} <= shown
    printed = "".join(out.get("text", "") for cell in notebook.cells for out in cell.outputs)
    assert "ONNX Runtime" in printed and 'extern "C"' in printed
