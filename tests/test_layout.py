"""The layout shows the design. import-linter holds the layers."""

import pytest

from tests.manual import ROOT


@pytest.mark.parametrize(("folder", "most"), [("autodeploy", 8), ("custom_ops", 12)])
def test_features_live_in_folders(folder, most):
    assert len(list((ROOT / folder).glob("*.py"))) <= most


def test_the_architecture_page_has_a_row_for_every_package():
    page = (ROOT / "docs" / "architecture.md").read_text()
    packages = [file.parent.name for file in ROOT.glob("autodeploy/*/__init__.py")]
    assert [name for name in packages if f"\n| `{name}/`" not in page] == []
