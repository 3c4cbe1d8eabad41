"""The blocking client."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import tidegate

from .conftest import op


def test_threads_share_one_client_to_start_follow_and_answer_runs(store):
    def one_order(number):
        ops = [op("none", "draft", emit=["a", "b"]), op("event", "paid"), op("ask", "ship")]
        run = client.start("script", {"ops": ops}, id=f"order-{number}")
        assert run.send("paid", number, id="1") and not run.send("paid", number, id="1")
        assert run.wait(60) == "needs_person"
        run.answer("ship", True)
        return [event.value for event in run.events()], run.result(60)

    store.worker()
    with store.client() as client, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(one_order, range(4))) == [(["a", "b"], ["draft", n, True]) for n in range(4)]
        assert "".join(client.run("order-0").sse("1")).startswith("id: 2\n")


def test_a_timeout_leaves_the_run_and_the_client_usable(embedded):
    with embedded.client() as client:
        run = client.start("script", {"ops": []})
        with pytest.raises(TimeoutError):
            run.result(timeout=0.1)
        assert client.runs()[0].waiting_for_worker
        embedded.worker()
        assert run.result(timeout=30) == []
        with pytest.raises(tidegate.NoSuchRunError):
            client.run("other").send("paid")
        with pytest.raises(tidegate.InvalidInputError, match="after"):
            run.sse("nonsense")


@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
def test_a_client_made_before_a_fork_works_in_both_processes(store):
    store.worker()
    with store.client() as client:
        run = client.start("script", {"ops": [op("event", "a"), op("event", "b")]})
        if (child := os.fork()) == 0:
            try:
                run.send("a", "child")
                client.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        run.send("b", "parent")
        assert run.result(timeout=30) == ["child", "parent"]
