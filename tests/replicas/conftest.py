import pytest
from helpers import until

from .gateways import DAY_OF_12, healthy


@pytest.fixture
def replicas(start, sim):
    def replicas(url, config=DAY_OF_12, count=3, env=None):
        gateways = [start("serve", "--upstream", sim.url, "--redis", url, config=config, env=env) for _ in range(count)]
        until(lambda: healthy(gateways))
        return gateways

    return replicas
