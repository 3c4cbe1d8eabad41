import subprocess
import sys

from conftest import ROOT


def test_the_python_reference_matches_the_source():
    generated = subprocess.check_output([sys.executable, ROOT / "scripts/python-reference"], text=True)
    assert (ROOT / "docs/python-reference.md").read_text() == generated, "the page's first lines say how to renew it"
