import re
import runpy
from pathlib import Path

import pytest

import jaxstat as js

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(example, page.name, "exec"), scope)
    assert scope["js"] is js
    for figure in re.findall(r"\]\(figures/(.*?)\)", page.read_text("utf-8")):
        assert (page.parent / "figures" / figure).exists()
        assert (tmp_path / figure).exists() or (ROOT / "examples" / figure).with_suffix(".py").exists()


def test_the_coverage_example():
    example = runpy.run_path(str(ROOT / "examples" / "coverage.py"))
    study = example["run"](256, [20])
    assert study.select("Wald", slope=3.0).n_used[1] < 230 and not study.select("Firth").status.any()
    assert len(example["draw"](study).axes) == 2


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"::: jaxstat\.(\w+)", (ROOT / "docs" / "reference.md").read_text("utf-8"))
    assert sorted(listed) == sorted([*js.__all__, "sklearn"])


def test_the_demo(capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    output = capsys.readouterr().out
    assert "10,000 OK" in output and "5,000 OK" in output
    assert 0.04 < (demo["batch"].pvalue[:, 1:] < 0.05).mean() < 0.06


def test_the_data_sets_are_as_described():
    for name, rows in dict(election=944, investment=220, strikes=62).items():
        load = getattr(js.datasets, name)
        assert len(load()) == rows and all(f"`{column}`" in load.__doc__ for column in load())
