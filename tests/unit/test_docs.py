import re
import runpy

import pytest
from support.harness import ROOT

pytestmark = pytest.mark.once


def test_the_generated_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert "<!-- generated -->\n| " in text
        assert path.read_text() == text, "run python docs/generate.py"


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
