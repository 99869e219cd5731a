import re
import runpy
from pathlib import Path

from difftest.ci.bugs import bundled_bugs

ROOT = Path(__file__).parents[2]


def test_the_page_of_bugs_is_what_their_folder_gives():
    bugs = runpy.run_path(str(ROOT / "benchmarks" / "bugs.py"))
    assert bugs["PAGE"].read_text() == bugs["page"](bundled_bugs())


def test_the_architecture_page_names_every_package():
    rows = re.findall(r"(?m)^\| (`\w+/`(?:, `\w+/`)*) \|", (ROOT / "docs" / "architecture.md").read_text())
    named = re.findall(r"\w+", " ".join(rows))
    assert set(named) == {path.parent.name for path in ROOT.glob("difftest/*/__init__.py")}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
