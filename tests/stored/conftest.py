import shutil

import pytest

from .programs import FORMATS
from .provider import Provider


@pytest.fixture(params=FORMATS, ids=lambda folder: folder.name)
def fixture(request, tmp_path):
    """A copy of one release's folder."""
    return shutil.copytree(request.param, tmp_path / "fixture")


@pytest.fixture
def provider(tmp_path):
    with Provider(tmp_path, "now") as provider:
        yield provider
