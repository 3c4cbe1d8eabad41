import pytest

from .load import CONFIG
from .provider import Provider


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture
def serve(start, provider):
    def serve(*flags, config="", env=None):
        return start("serve", "--upstream", provider.url, *flags, config=CONFIG + config, env=env)

    return serve


@pytest.fixture(params=["directory", "redis"])
def store(request):
    """The command-line flags that select the store."""
    return ["--redis", request.getfixturevalue("redis")().url] if request.param == "redis" else []
