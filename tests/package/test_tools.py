import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import tidegate
from tidegate import RetryPolicy, Service, with_retry

QUICK = RetryPolicy(backoff=0.01, jitter=0)


@pytest.fixture(params=["async", "blocking"])
def tool(request):
    """Makes a blocking or async tool from a blocking function, and returns a blocking function that calls it."""

    def tool(service, body, **options):
        if request.param == "blocking":
            return service.tool(**options)(body)

        @service.tool(**options)
        async def awaiting(*arguments):
            return body(*arguments)

        return lambda *arguments: asyncio.run(awaiting(*arguments))

    return tool


def test_threads_and_tasks_share_one_limit():
    service, running, most = Service("search", concurrency=2), set(), []

    @service.tool(effect="none")
    def blocking(name):
        running.add(name)
        time.sleep(0.03)
        most.append(len(running))
        running.remove(name)

    @Service("search", concurrency=2).tool(effect="none")
    async def awaiting(name):
        await asyncio.to_thread(blocking.__wrapped__, name)

    async def many():
        await asyncio.gather(*map(awaiting, "abcdef"))

    with ThreadPoolExecutor(6) as threads:
        results = threads.map(blocking, range(6))
        asyncio.run(many())
        list(results)
    assert (len(most), max(most)) == (12, 2)


def test_a_throttled_tool_waits_or_raises_a_typed_error(tool, provider):
    server = provider((429, {"retry-after": "0.2"}), (200, {}), (429, {"retry-after": "0.05"}))

    def fetch():
        response = requests.get(server.url, timeout=30)
        response.raise_for_status()
        return response.status_code

    protected = tool(Service("api", retry=QUICK), fetch, effect="none")
    assert protected() == 200 and server.times[1] - server.times[0] >= 0.2
    with pytest.raises(tidegate.BackendRateLimitError) as caught:
        with_retry(protected, QUICK)()
    assert (caught.value.retry_after, len(server.times)) == (0.05, 5)
    assert isinstance(caught.value.__cause__, requests.HTTPError)


@pytest.mark.parametrize(
    ("options", "runs"),
    [
        ({"effect": "at_most_once"}, 1),
        ({"effect": "idempotent"}, 3),
        ({"effect": "idempotent", "key": "order-{}".format}, 3),
    ],
)
@pytest.mark.parametrize("error", [ConnectionError, tidegate.Throttled])
def test_a_side_effect_is_retried_only_if_idempotent_and_with_the_same_key(tool, options, runs, error):
    keys = []

    def charge(order):
        keys.append(tidegate.idempotency_key())
        raise error

    with pytest.raises((ConnectionError, tidegate.BackendRateLimitError)):
        with_retry(tool(Service("bank", retry=QUICK), charge, **options), QUICK)(17)
    assert (len(keys), len(set(keys)), keys[0] == "order-17") == (runs, 1, "key" in options)


def test_a_node_is_not_run_again_after_a_side_effect(tool, provider):
    charges, llm = [], provider(["Cut"]).backend()
    charge = tool(Service("bank"), charges.append, effect="at_most_once")

    @with_retry(QUICK)
    def node():
        charge(17)
        llm.complete_sync([{"role": "user", "content": "Write the receipt."}])

    with pytest.raises(tidegate.StreamBrokenError):
        node()
    assert charges == [17]


def test_only_a_services_own_failures_open_its_breaker(tool):
    runs = []

    def fail(error):
        runs.append(error)
        raise error

    protected = tool(Service("api", failures=3, concurrency=1, retry=QUICK), fail, effect="none")
    with tidegate.scope(profile="interactive"):
        for error in [ValueError, tidegate.Interrupt, KeyboardInterrupt] * 3 + [OSError]:
            with pytest.raises(error):
                protected(error)
        with pytest.raises(tidegate.CircuitOpenError):
            protected(OSError)
    assert len(runs) == 9 + 3
