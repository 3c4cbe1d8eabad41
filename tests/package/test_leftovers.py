"""Work that is still running after its node has failed, timed out or been closed."""

import asyncio
import threading

import pytest
import tidegate
from helpers import MESSAGES, until

QUICK = tidegate.RetryPolicy(backoff=0.01, jitter=0)


def test_a_failed_attempts_queued_side_effect_does_not_run_when_the_node_is_retried():
    service, charges, leftovers = tidegate.Service("payments", concurrency=1), [], []

    @service.tool(effect="at_most_once")
    async def charge():
        charges.append(1)

    async def main():
        release = asyncio.Event()
        blocker = asyncio.create_task(service.tool(effect="none")(release.wait)())

        @tidegate.with_retry(QUICK)
        async def node():
            leftovers.append(asyncio.create_task(charge()))
            await asyncio.sleep(0.1)
            if len(leftovers) == 1:
                raise OSError
            release.set()

        await node()
        return await asyncio.gather(*leftovers, blocker, return_exceptions=True)

    assert "being run again" in str(asyncio.run(main())[0])
    assert charges == [1]


def test_a_timed_out_thread_cannot_call_an_async_tool():
    release, ended, reads = threading.Event(), [], []

    @tidegate.Service("almanac").tool(effect="none")
    async def read():
        reads.append(1)

    @tidegate.with_timeout(0.05)
    def node():
        release.wait(30)
        try:
            asyncio.run(read())
        finally:
            ended.append(1)

    with pytest.raises(tidegate.NodeTimeoutError):
        node()
    release.set()
    until(lambda: ended)
    assert reads == []


def test_a_blocking_timeout_in_the_middle_of_retries_is_not_retried():
    release, runs = threading.Event(), []

    @tidegate.with_retry(QUICK)
    @tidegate.with_timeout(1)
    @tidegate.with_retry(QUICK)
    def node():
        runs.append(1)
        if len(runs) == 1:
            raise OSError
        release.wait(30)

    with pytest.raises(tidegate.NodeTimeoutError):
        node()
    release.set()
    assert len(runs) == 2


def test_closing_a_stream_wakes_its_reader(provider):
    async def main():
        chat = provider(["Hel", 5.0, None]).backend().chat(MESSAGES)
        await anext(chat)
        reader = asyncio.ensure_future(anext(chat))
        await asyncio.sleep(0.05)
        chat.close()
        await asyncio.wait_for(reader, 30)

    with pytest.raises(tidegate.TidegateError, match="closed before its end"):
        asyncio.run(main())
