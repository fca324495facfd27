"""Every Python example in the README and docs runs, page by page, in one scope for each page."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path

import pytest
from commands import run

import crowdnms
from crowdnms._options import METHODS
from crowdnms.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text() and page.name != "tutorial.md"  # it has its own tests
]
OPTIONAL = {"torch", "torchvision", "sahi", "supervision", "ultralytics"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.usefixtures("contained_ultralytics")
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope, absent = page.read_text(), {}, set()
    if "scenes/" in text:
        assert main(["scenes", "scenes"]) == 0
    if "runs/tiny" in text:
        pytest.importorskip("timm")
        run("train scenes/train.odgt scenes --preset tiny --out runs/tiny --steps 1")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        needs = OPTIONAL & set(re.findall(r"\w+", re.sub(r"#.*", "", code)))
        missing = {name for name in needs if importlib.util.find_spec(name) is None}
        absent |= missing
        if not missing:
            exec(compile(code, page.name, "exec"), scope)
    if absent:
        pytest.skip(f"ran all but the examples that need {', '.join(sorted(absent))}")


@pytest.mark.parametrize(
    "name", [*(f"{method}_nms" for method in METHODS), "merge_boxes", "postprocess"]
)
def test_the_defaults_are_those_in_the_docs(name):
    page = "pipelines.md" if name == "postprocess" else "api.md"
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    written = dict(re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", text, re.MULTILINE))
    if name == "postprocess":
        written |= dict.fromkeys(("density", "count", "nearby"), "None")
    else:
        assert "`None` for greedy and adaptive, else `0.001`" in text
        written["score_threshold"] = "None" if name in ("greedy_nms", "adaptive_nms") else "0.001"
        signature = re.search(rf"^{name}\(([^)]*)\)", text, re.MULTILINE)[1]
        written |= dict(re.findall(r"(\w+)=([^,]+)", signature))
    for parameter in inspect.signature(getattr(crowdnms, name)).parameters.values():
        if parameter.default is not parameter.empty:
            assert parameter.default == ast.literal_eval(written[parameter.name]), parameter.name


def test_the_readme_describes_its_picture(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["demo", "--out", str(tmp_path / "demo.webp")]) == 0
    rows = re.findall(r"^(\w+).NMS +(\d+) +(\d+)", capsys.readouterr().out, re.MULTILINE)
    missed = {name: 60 - int(found) for name, found, _ in rows}
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"greedy NMS misses {missed['Greedy']} of 60 people, and MA-NMS none" in text
    assert missed["MA"] == 0
    assert max(int(false) for _, _, false in rows) <= 3  # NOH has 15 without its rescue


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
