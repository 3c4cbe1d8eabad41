import asyncio
import inspect
import time
import urllib.request

import httpx
import openai
import pytest
import tidegate
from helpers import MESSAGES
from langgraph.errors import GraphInterrupt
from tidegate import NodeTimeoutError, RetryPolicy, with_retry, with_timeout

QUICK = RetryPolicy(backoff=0.01, jitter=0)
ORDERS = [
    lambda node: with_retry(with_timeout(node, 30), QUICK),
    lambda node: with_timeout(with_retry(node, QUICK), 30),
    lambda node: with_retry(QUICK)(with_timeout(30)(with_retry(policy=QUICK)(node))),
]


@pytest.fixture(params=["async", "blocking", "lambda"])
def run(request):
    """Makes a node (async, blocking or a lambda) from a blocking function, wraps it and calls it."""

    def run(wrap, body):
        async def node():
            return body()

        if request.param == "blocking":
            return wrap(body)()

        async def main():
            return await wrap(node if request.param == "async" else lambda: node())()

        return asyncio.run(main())

    return run


def failing(*errors):
    """Returns a function that raises each error in turn and repeats the last. `None` means success."""

    def body():
        body.runs += 1
        if error := errors[min(body.runs, len(errors)) - 1]:
            raise error
        return "done"

    body.runs = 0
    return body


@pytest.mark.parametrize("wrap", ORDERS)
def test_nested_wrappers_do_not_multiply_retries_and_the_nodes_own_error_is_raised(run, wrap):
    assert run(wrap, failing(ConnectionError(), TimeoutError(), None)) == "done"
    error = ValueError("not JSON")
    for _ in range(2):
        body = failing(error)
        with pytest.raises(ValueError) as caught:
            run(wrap, body)
        assert (caught.value, body.runs) == (error, 3)


@pytest.mark.parametrize("wrap", ORDERS)
@pytest.mark.parametrize("make", [lambda: tidegate.Interrupt({"approve": 17}), GraphInterrupt, NameError, SystemExit])
def test_interrupts_and_bugs_pass_through_untouched(run, wrap, make):
    error = make()
    body, before = failing(error), dict(vars(error))
    with pytest.raises(type(error)) as caught:
        run(wrap, body)
    assert (caught.value, body.runs, vars(error)) == (error, 1, before)


@pytest.mark.parametrize("wrap", ORDERS)
def test_a_backends_retries_are_not_multiplied_and_a_broken_stream_reruns_the_node(run, wrap, provider):
    down = provider((500, {}))

    def wrapping_the_error():
        try:
            down.backend().complete_sync(MESSAGES)
        except tidegate.TidegateError as error:
            raise RuntimeError("planning failed") from error

    with pytest.raises(RuntimeError):
        run(wrap, wrapping_the_error)
    assert len(down.times) == 3

    llm = provider(["Plan", ""], ["Sum"], ["Plan", ""], ["Summary", ""]).backend()
    assert run(wrap, lambda: [llm.complete_sync(MESSAGES).text for _ in range(2)]) == ["Plan", "Summary"]


def test_a_gateways_final_error_raised_by_an_sdk_is_not_retried(provider, configure):
    configure("[profiles.standard]\nmax_retries = 1\nbackoff = 0")
    down = provider((500, {}))
    with tidegate.gateway(upstream=down.url), pytest.raises(openai.InternalServerError):
        with_retry(openai.OpenAI(api_key="k").chat.completions.create, QUICK)(model="m", messages=MESSAGES)
    assert len(down.times) == 2


@pytest.mark.parametrize(
    "post", [lambda url: httpx.post(url).raise_for_status(), lambda url: urllib.request.urlopen(url, b"")]
)
def test_http_429_is_retried_after_its_wait_and_404_is_not_retried(provider, post):
    server = provider((429, {"retry-after": "0.3"}), (404, {}))
    with pytest.raises(Exception, match="404"):
        with_retry(post, QUICK)(server.url)
    first, second = server.times
    assert second - first >= 0.3


def test_retry_on_narrows_retries_but_never_retries_a_final_error(provider):
    for errors, runs in [((KeyError(), OSError()), 2), ((tidegate.GuardError(),), 1)]:
        body = failing(*errors)
        with pytest.raises(type(errors[-1])):
            with_retry(body, QUICK, retry_on=(KeyError, tidegate.TidegateError))()
        assert body.runs == runs


@pytest.mark.parametrize("wrap", ORDERS)
@pytest.mark.parametrize("during_backoff", [False, True])
def test_cancellation_passes_through(wrap, during_backoff):
    runs = []

    async def node():
        runs.append(asyncio.get_running_loop().call_soon(task.cancel, "enough"))
        if during_backoff:
            raise OSError
        await asyncio.sleep(30)

    async def main():
        nonlocal task
        task = asyncio.ensure_future(wrap(node)())
        await asyncio.wait([task])

    task = None
    asyncio.run(main())
    assert task.cancelled() and len(runs) == 1


@pytest.mark.parametrize("blocking", [False, True])
def test_a_timeout_is_retried_unless_it_cut_a_backends_own_retries_short(provider, blocking):
    def call(server, **settings):
        llm = server.backend(**settings)
        result = with_retry(with_timeout(llm.complete_sync if blocking else llm.complete, 1), QUICK)(MESSAGES)
        return result if blocking else asyncio.run(result)

    assert call(provider(["Late", 3.0], ["Hi", ""])).text == "Hi"
    down = provider((500, {}))
    with pytest.raises(NodeTimeoutError, match="1 s"):
        call(down, retry=RetryPolicy(backoff=30))
    assert len(down.times) == 1


def test_a_nodes_own_timeout_error_does_not_become_a_node_timeout_error():
    async def node():
        await asyncio.wait_for(asyncio.sleep(30), 0.01)

    with pytest.raises(asyncio.TimeoutError) as caught:
        asyncio.run(with_timeout(node, 30)())
    assert not isinstance(caught.value, NodeTimeoutError)


def test_a_blocking_node_that_timed_out_makes_no_further_calls(provider):
    server, ended = provider(["Hi", ""]), []

    def node():
        try:
            time.sleep(0.3)
            server.backend().complete_sync(MESSAGES)
        finally:
            ended.append(True)

    with pytest.raises(TimeoutError):
        with_timeout(node, 0.05)()
    while not ended:
        time.sleep(0.01)
    assert server.times == []


def test_signatures_are_kept_and_generators_refused():
    async def node(state: dict, *, depth: int = 1) -> str:
        """Plans."""

    wrapped = with_retry(with_timeout(node, 1))
    assert inspect.iscoroutinefunction(wrapped) and inspect.signature(wrapped) == inspect.signature(node)
    assert (wrapped.__name__, wrapped.__doc__) == ("node", "Plans.")

    async def stream():
        yield

    with pytest.raises(ValueError, match="generator"):
        with_retry(stream)
