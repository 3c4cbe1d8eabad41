"""The real coding agents act on Tidegate's errors."""

import pytest
from clients import CLIENTS
from launch import run_agent
from matrix import CLIS
from vendors.script import Reply
from vendors.vendor import Rejection

OVERFLOW = "request (9000 tokens) exceeds the available context size (8192 tokens), try increasing it"


@pytest.mark.parametrize("client", CLIS)
def test_a_spent_budget_is_shown_in_words_and_not_retried(client, tmp_path):
    def spend(launch):
        launch.forget_address()
        launch.configure("[[budgets]]\nscope = 'fleet'\nperiod = 'day'\ntokens = 10")

    code, output, _, _ = run_agent(client, tmp_path, spend)
    shown, summary = output.split("\ntidegate: ")
    assert code != 0 and "Tidegate: the budget of 10 tokens a day for the fleet" in shown, output
    assert summary.startswith(f"{1 + len(CLIENTS[client].side_models)} call"), output


def overflow_once(launch):
    """The call that brings the second tool result overflows, in the words of llama.cpp."""
    begin, overflows = launch.mock.begin, [Rejection(OVERFLOW)]

    def begin_or_overflow(call, history):
        begin(call, history)
        if call.turn == 2 and overflows:
            raise overflows.pop()

    launch.mock.begin = begin_or_overflow


def test_claude_code_compacts_when_another_server_overflows(tmp_path):
    def overflow_then_summarize(launch):
        overflow_once(launch)
        reply, calls = launch.mock.script.reply, launch.mock.calls
        summary = Reply("<summary>The notes were read.</summary>")
        launch.mock.script.reply = lambda history: summary if len(calls) > 3 else reply(history)

    code, output, mock, _ = run_agent("claude-code", tmp_path, overflow_then_summarize)
    assert code == 0 and [call.status for call in mock.calls] == [200, 200, 400, 200, 200], output
    assert "The notes were read." in str(mock.calls[-1].body["messages"][0])


def test_codex_recognizes_another_servers_overflow(tmp_path):
    _, output, mock, _ = run_agent("codex", tmp_path, overflow_once)
    assert "ran out of room in the model's context window" in output and len(mock.calls) == 3, output
