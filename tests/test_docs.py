import re
import runpy

import pytest

from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    rendered = runpy.run_path(ROOT / "docs" / "make_config_reference.py")["render"]()
    assert (ROOT / "docs" / "config.md").read_text("utf-8") == rendered, "run python docs/make_config_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_example_task_learns():
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "extending.md").read_text("utf-8"), re.DOTALL)
    names = {"__name__": "example"}
    exec(example, names)
    assert names["run"].metrics["valid"]["accuracy"] > 0.9
