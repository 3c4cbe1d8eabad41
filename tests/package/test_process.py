"""Ctrl-C, cancellation, threads, forks, notebooks and the interpreter's exit."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tidegate
import uvloop
from conftest import run_command
from helpers import MESSAGES, fault, stats, until
from jupyter_client.manager import run_kernel

COMMAND = str(Path(sys.executable).parent / "tidegate")


def output(process):
    out, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    return out.split()


@pytest.fixture
def one_slot(sim, configure):
    configure(f"[providers.main]\nkind = 'openai'\nbase_url = '{sim.url}'\n[[providers.main.limits]]\nconcurrency = 1")
    return tidegate.OpenAIBackend("sim", base_url=sim.url, max_wait=20)


@pytest.mark.parametrize(
    "waiting",
    [
        "llm.complete_sync(HELLO, **STALL)",
        "list(llm.chat(HELLO, **STALL))",
        "asyncio.run(llm.complete(HELLO, **STALL))",
        "tidegate.with_retry(tidegate.with_timeout(llm.complete_sync, 600))(HELLO, **STALL)",
    ],
)
def test_ctrl_c_interrupts_a_call_and_the_engine_keeps_working(python, sim, waiting):
    process = python(f"try: {waiting}\nexcept KeyboardInterrupt: print(llm.complete_sync(HELLO).attempts)")
    until(lambda: stats(sim)["requests"] == 1)
    process.send_signal(signal.SIGINT)
    assert output(process) == ["1"]


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_cancelled_and_dropped_calls_free_their_slot_and_are_never_sent(sim, one_slot, run):
    async def main():
        running = asyncio.ensure_future(one_slot.complete(MESSAGES, headers=fault("stall")))
        queued = asyncio.ensure_future(one_slot.complete(MESSAGES))
        await asyncio.to_thread(until, lambda: stats(sim)["requests"] == 1)
        for task in (queued, running):
            task.cancel()
            await asyncio.wait([task])
        async for _ in one_slot.chat(MESSAGES, headers=fault("stall")):
            break
        return await one_slot.complete(MESSAGES)

    assert run(main()).text and stats(sim)["requests"] == 3


def test_a_blocked_event_loop_does_not_block_other_calls(one_slot):
    async def main():
        waiting = [asyncio.ensure_future(one_slot.complete(MESSAGES)) for _ in range(3)]
        await asyncio.sleep(0)
        return [one_slot.complete_sync(MESSAGES), *await asyncio.gather(*waiting)]

    assert all(reply.text for reply in asyncio.run(main()))


def test_waiting_threads_release_the_gil(serve_http, provider):
    # The server is Python too, and answers only once all eight calls have reached it.
    server, together = provider(["Hi", ""]), threading.Barrier(8, timeout=20)
    port = serve_http(lambda request: (together.wait(), server.handle(request)))
    llm = server.backend(0, base_url=f"http://127.0.0.1:{port}")

    def call(number):
        return (llm.complete_sync(MESSAGES) if number % 2 else asyncio.run(llm.complete(MESSAGES))).text

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(call, range(8))) == ["Hi"] * 8


def test_event_loops_leave_no_descriptors_behind(sim):
    llm = tidegate.OpenAIBackend("sim", base_url=sim.url)

    def descriptors_after(loops):
        for _ in range(loops):
            asyncio.run(llm.complete(MESSAGES))
        gc.collect()
        return len(os.listdir("/dev/fd"))

    assert descriptors_after(1) + 5 > descriptors_after(20)


def test_children_forked_under_load_work_and_share_the_parents_store(python, tmp_path):
    limits = tmp_path / "limits.toml"
    limits.write_text("[[budgets]]\nscope = 'agent'\nperiod = 'day'\ntokens = 1_000_000")
    process = python(f"""
        import multiprocessing, json, urllib.request
        tidegate.configure({str(limits)!r})
        def call(name):
            with tidegate.scope(agent=name):
                return asyncio.run(llm.complete(HELLO)).attempts + llm.complete_sync(HELLO).attempts
        def load():
            while busy: attempts.add(llm.complete_sync([{{'role': 'user', 'content': os.urandom(8).hex()}}]).attempts)
        busy, attempts = True, set()
        threads = [threading.Thread(target=load) for _ in range(3)]
        for thread in threads: thread.start()
        with multiprocessing.get_context('fork').Pool(3, maxtasksperchild=1) as pool:
            print(*set(pool.map(call, [f'child-{{number}}' for number in range(12)], chunksize=1)))
            pool.close(), pool.join()
        busy = False
        for thread in threads: thread.join()
        time.sleep(0.5)
        with tidegate.gateway() as gateway, urllib.request.urlopen(gateway.url + '/tidegate/v1/budgets') as reply:
            print(*attempts, len(json.load(reply)['budgets']))
    """)
    assert output(process) == ["2", "1", "12"]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_multiprocessing_child_saves_its_usage_before_it_exits(python, tmp_path, method):
    (tmp_path / "job.py").write_text(f"""
import threading, time, tidegate
tidegate.configure(data_dir={str(tmp_path / "data")!r})
def call(delay):
    time.sleep(delay)
    tidegate.OpenAIBackend('m').complete_sync([{{'role': 'user', 'content': 'Hello'}}])
def work():
    call(0), call(0)
    threading.Thread(target=call, args=[0.05]).start()
""")
    process = python(f"""
        sys.path.append({str(tmp_path)!r})
        import job, multiprocessing
        child = multiprocessing.get_context({method!r}).Process(target=job.work)
        child.start(), child.join()
    """)
    assert output(process) == []
    assert json.loads(run_command("usage", "--data-dir", tmp_path / "data", "--format", "json"))["total"]["calls"] == 3


def test_a_forked_child_does_not_disturb_its_parents_stream_or_gateway(python):
    process = python("""
        import openai
        with tidegate.gateway():
            stream = llm.chat(HELLO, **STALL)
            next(stream)
            if os.fork() == 0:
                try: list(stream)
                except tidegate.TidegateError as error: print('forked' in str(error), flush=True)
                sys.exit()
            print(os.wait()[1], llm.complete_sync(HELLO).attempts)
            with openai.OpenAI() as client: print(client.responses.create(model='m', input='Hello').status)
    """)
    assert output(process) == ["True", "0", "1", "completed"]


def test_the_interpreter_exits_cleanly_with_calls_in_flight(python):
    program = """
        def load(call):
            for number in range(10**9): call([{'role': 'user', 'content': f'{id(call)} {number}'}])
        for call in (llm.complete_sync, lambda messages: asyncio.run(llm.complete(messages))) * 2:
            threading.Thread(target=load, args=(call,), daemon=True).start()
        stream = llm.chat(HELLO, **STALL)
        next(stream)
        tidegate.gateway().__enter__()
        print('bye')
    """
    assert [output(process) for process in [python(program) for _ in range(4)]] == [["bye"]] * 4


def test_spending_is_stored_at_exit(python, tmp_path):
    limits = tmp_path / "limits.toml"
    limits.write_text("[[budgets]]\nscope = 'fleet'\nperiod = 'month'\ntokens = 500")
    program = f"""
        tidegate.configure({str(limits)!r})
        try: print(llm.complete_sync([{{'role': 'user', 'content': 'tide ' * 250}}], max_tokens=5).attempts)
        except tidegate.BudgetError: print('spent')
    """
    assert [output(python(program)) for _ in range(2)] == [["1"], ["spent"]]


def test_a_notebook_can_await_block_on_and_interrupt_calls(sim):
    with run_kernel() as kernel:

        def cell(code, **options):
            return kernel.execute_interactive(code, timeout=60, output_hook=lambda _: None, **options)["content"]

        setup = f"import tidegate; llm = tidegate.OpenAIBackend('m', base_url={sim.url!r}); messages = {MESSAGES}"
        for code in (setup, "assert (await llm.complete(messages)).text", "assert llm.complete_sync(messages).text"):
            assert cell(code)["status"] == "ok"
        interrupt = threading.Thread(
            target=lambda: (until(lambda: stats(sim)["requests"] == 3), kernel.parent.interrupt_kernel())
        )
        interrupt.start()
        stalled = cell(f"llm.complete_sync(messages, headers={fault('stall')})", stop_on_error=False)
        interrupt.join()
        assert stalled["ename"] == "KeyboardInterrupt"
        assert cell("assert [event async for event in llm.chat(messages)]")["status"] == "ok"


def test_importing_starts_nothing_and_loads_nothing_heavy():
    program = (
        "import sys, threading, tidegate; print(threading.active_count(), {'asyncio', 'logging'} & {*sys.modules})"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "1 set()\n"


def test_the_package_installs_the_tidegate_command(tmp_path):
    version = subprocess.run([COMMAND, "--version"], capture_output=True, text=True).stdout
    assert version == f"tidegate {tidegate.__version__}\n"
    assert subprocess.run([COMMAND, "run", "--", "sh", "-c", "exit 7"], capture_output=True).returncode == 7
    with subprocess.Popen([COMMAND, "serve", "--listen", ":0"], stderr=subprocess.PIPE, text=True) as server:
        assert "listening" in server.stderr.readline()
        time.sleep(0.1)
        server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read()
    assert server.returncode == 0
