"""The mocks behave as the official SDKs expect."""

import io
import json

from helpers import until

from .conftest import only
from .vendors import Anthropic, Gemini


def test_openais_sdk_runs_a_job(vendor):
    import openai

    client = openai.OpenAI()
    line = {"custom_id": "a", "method": "POST", "url": vendor.path, "body": vendor.body("Hello")}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    first, second = (
        client.batches.create(input_file_id=file.id, endpoint=vendor.path, completion_window="24h") for _ in range(2)
    )
    vendor.jobs[second.id].created += 60
    assert client.batches.cancel(second.id).status == "cancelling"
    until(lambda: client.batches.retrieve(first.id).status == "completed")
    assert "Re: Hello" in client.files.content(client.batches.retrieve(first.id).output_file_id).text
    assert [job.id for job in client.batches.list(limit=1)] == [second.id, first.id]
    assert [file.filename for file in client.files.list(purpose="batch").data] == ["in.jsonl"]
    assert client.files.delete(file.id).deleted


@only(Anthropic)
def test_anthropics_sdk_runs_a_job(vendor):
    import anthropic

    batches, vendor.stall_at = anthropic.Anthropic().messages.batches, 0
    first, second = (batches.create(requests=[{"custom_id": "a", "params": vendor.body("Hello")}]) for _ in range(2))
    assert batches.cancel(second.id).processing_status == "canceling"
    vendor.stall_at = None
    until(lambda: batches.retrieve(first.id).processing_status == "ended")
    assert next(iter(batches.results(first.id))).result.message.content[0].text.startswith("Re: Hello")
    assert next(iter(batches.results(second.id))).result.type == "canceled"
    assert [job.id for job in batches.list(limit=1)] == [second.id, first.id]


@only(Gemini)
def test_geminis_sdk_runs_a_job(vendor):
    from google import genai

    client, vendor.stall_at = genai.Client(), 0
    content = io.BytesIO(json.dumps({"key": "a", "request": vendor.body("Hello")}).encode())
    file = client.files.upload(file=content, config={"name": "mine", "mime_type": "application/jsonl"})
    first, second = (
        client.batches.create(model=vendor.model, src=file.name, config={"display_name": "x"}) for _ in range(2)
    )
    client.batches.cancel(name=second.name)
    vendor.stall_at = None
    until(lambda: client.batches.get(name=first.name).state == "JOB_STATE_SUCCEEDED")
    assert b"Re: Hello" in client.files.download(file=client.batches.get(name=first.name).dest.file_name)
    assert [job.state for job in client.batches.list(config={"page_size": 1})] == [
        "JOB_STATE_CANCELLED",
        "JOB_STATE_SUCCEEDED",
    ]
    client.files.delete(name=file.name)
    assert not vendor.files
