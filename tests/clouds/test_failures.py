"""The clouds' errors and broken streams, as callers with first-party SDKs see them."""

import struct

import anthropic
import openai
import pytest
from google.genai import errors
from vendors.vendor import Rejection

from clouds.callers import ANSWER, QUESTION, ask, claude, gemini, gpt
from clouds.mocks.bedrock import NOVA, SONNET, failure
from clouds.mocks.eventstream import checksummed, event, exception, frame
from clouds.mocks.service import HANG_UP
from clouds.mocks.vertex import BUSY, GEMINI, UNAVAILABLE

NO_RETRIES = "[profiles.standard]\nmax_retries = 0\n"
# The breaker would open on so many failures in a row.
NO_BREAKER = "[breaker]\nenabled = false\n"
# Each way to read a Bedrock stream: the caller's SDK, the model, and the error that the SDK raises.
STREAMS = {
    "messages": (claude, f"aws/{SONNET}", anthropic.APIStatusError),
    "converse": (gpt, f"aws/{NOVA}", openai.APIError),
}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


# What takes the place of a frame and of all that follow it.
BREAKS = {
    "throttled": lambda _: [exception("throttlingException", "Too many tokens, please wait before trying again.")],
    "unavailable": lambda _: [exception("serviceUnavailableException", "Bedrock is unable to process your request.")],
    "stream error": lambda _: [exception("modelStreamErrorException", "The model failed.")],
    "internal": lambda _: [exception("internalServerException", "The system encountered an unexpected error.")],
    "error frame": lambda _: [
        frame({":message-type": "error", ":error-code": "InternalFailure", ":error-message": "No"}, b"")
    ],
    "bad length checksum": lambda rest: [flipped(rest[0], 9), *rest[1:]],
    "bad payload": lambda rest: [flipped(rest[0], len(rest[0]) - 10), *rest[1:]],
    "too short": lambda rest: [checksummed(struct.pack(">II", 4, 0)), *rest],
    "too long": lambda rest: [checksummed(struct.pack(">II", 2**32 - 1, 0)), *rest, 60.0],
    "cut frame": lambda rest: [rest[0][:30]],
    "early end": lambda _: [],
    "lost connection": lambda rest: [rest[0][:30], HANG_UP],
}


def broken_at(index, rewrite):
    return lambda frames: [*frames[:index], 0.02, *rewrite(frames[index:])]


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_that_breaks_before_its_content_is_retried(clouds, api):
    sdk, model, _ = STREAMS[api]
    client, bedrock = sdk(clouds.gateway(clouds.aws(), NO_BREAKER)), clouds.bedrock
    for number, (name, rewrite) in enumerate(BREAKS.items()):
        bedrock.requests.clear()
        bedrock.fail(broken_at(number % 2, rewrite))
        assert ask(client, model, True, messages=[{"role": "user", "content": name}], timeout=5) == ANSWER, name
        assert len(bedrock.requests) == 2, name


@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_that_breaks_after_its_content_ends_in_an_error(clouds, api):
    sdk, model, error = STREAMS[api]
    client, bedrock = sdk(clouds.gateway(clouds.aws(), NO_BREAKER)), clouds.bedrock
    for name, rewrite in BREAKS.items():
        bedrock.requests.clear()
        bedrock.fail(broken_at(-4, rewrite))
        with pytest.raises(error) as raised:
            ask(client, model, True, messages=[{"role": "user", "content": name}], timeout=5)
        assert not isinstance(raised.value, openai.APIConnectionError), name
        assert len(bedrock.requests) == 1, name
        if api == "messages":
            kinds = {"throttled": "rate_limit_error", "unavailable": "overloaded_error"}
            assert raised.value.body["error"]["type"] == kinds.get(name, "api_error"), name


@pytest.mark.parametrize("api", STREAMS)
def test_frames_may_be_split_anywhere_or_be_of_a_new_kind(clouds, api):
    sdk, model, _ = STREAMS[api]
    client = sdk(clouds.gateway(clouds.aws(), retries=NO_RETRIES))
    clouds.bedrock.fail(
        lambda frames: [piece for byte in b"".join(frames) for piece in (bytes([byte]), 0.0)],
        lambda frames: [b"".join(frames)],
        lambda frames: [frames[0], event("nextYearsEvent", {"level": 2}), *frames[1:]],
    )
    assert [ask(client, model, True) for _ in range(3)] == [ANSWER] * 3


@pytest.mark.parametrize("api", STREAMS)
def test_an_invalid_request_in_a_frame_is_not_retried(clouds, api):
    sdk, model, _ = STREAMS[api]
    clouds.bedrock.fail(*[lambda _: [exception("validationException", "The image is too large.")]] * 3)
    with pytest.raises((anthropic.BadRequestError, openai.BadRequestError), match="The image is too large"):
        ask(sdk(clouds.gateway(clouds.aws())), model, True)
    # A request that was written for Anthropic is tried once more, without any field that Bedrock may not know.
    sent = [str(request.body) for request in clouds.bedrock.requests]
    assert len(sent) == len(set(sent)) <= 2


@pytest.mark.parametrize(
    "name",
    [
        "Throttling",
        "ModelNotReady",
        "ServiceQuotaExceeded",
        "ServiceUnavailable",
        "InternalServer",
        "ModelTimeout",
        "ModelError",
    ],
)
def test_bedrocks_passing_errors_are_retried(clouds, name):
    clouds.bedrock.fail(rejection := failure(f"{name}Exception"))
    assert ask(claude(clouds.gateway(clouds.aws())), f"aws/{SONNET}") == ANSWER
    assert clouds.bedrock.statuses == [rejection.status, 200]


def test_vertexs_passing_errors_are_retried(clouds):
    client = claude(clouds.gateway(clouds.gcp()))
    for stream, rejection in [(False, BUSY), (True, BUSY), (True, UNAVAILABLE)]:
        clouds.vertex.fail(rejection)
        assert ask(client, "gcp/claude-sonnet-5", stream) == ANSWER
    assert clouds.vertex.statuses == [429, 200, 429, 200, 503, 200]


DAILY = failure("ThrottlingException", "Too many tokens per day, please wait before trying again.")
ERRORS = {
    "invalid": ("aws", Rejection("The image is too large."), {400}, "invalid_request", "invalid_request_error"),
    "overflow": (
        "aws",
        Rejection("Input is too long for requested model."),
        {400},
        "context_length",
        "invalid_request_error",
    ),
    "unknown model": (
        "aws",
        Rejection("The provided model identifier is invalid."),
        {404},
        "not_found",
        "not_found_error",
    ),
    "no access": ("aws", failure("AccessDeniedException"), {403}, "auth", "permission_error"),
    "throttled": ("aws", failure("ThrottlingException"), {429}, "throttled", "rate_limit_error"),
    "daily quota": ("aws", DAILY, {429}, "quota_exhausted", "rate_limit_error"),
    "unavailable": ("aws", failure("ServiceUnavailableException"), {503, 529}, "overloaded", "overloaded_error"),
    "vertex unavailable": ("gcp", UNAVAILABLE, {503, 529}, "overloaded", "overloaded_error"),
    "vertex invalid": (
        "gcp",
        Rejection("Request contains an invalid argument."),
        {400},
        "invalid_request",
        "invalid_request_error",
    ),
}


@pytest.mark.parametrize("case", ERRORS)
def test_an_error_reaches_anthropics_sdk_in_its_own_shape(clouds, case):
    name, rejection, statuses, error_class, kind = ERRORS[case]
    table, cloud, model = (
        (clouds.aws(), clouds.bedrock, SONNET) if name == "aws" else (clouds.gcp(), clouds.vertex, "claude-sonnet-5")
    )
    cloud.outage = rejection
    with pytest.raises(anthropic.APIStatusError) as raised:
        claude(clouds.gateway(table, retries=NO_RETRIES)).messages.create(
            model=f"{name}/{model}", stream=True, **QUESTION
        )
    error = raised.value
    assert (error.response.headers["x-tidegate-error"], error.body["error"]["type"]) == (error_class, kind)
    assert error.status_code in statuses and error.body["type"] == "error"
    assert rejection.message in error.body["error"]["message"]
    assert case != "overflow" or error.body["error"]["message"].startswith("prompt is too long")


def test_an_error_reaches_the_other_sdks_in_their_own_shapes(clouds):
    gateway = clouds.gateway(clouds.aws(), clouds.gcp())
    clouds.bedrock.outage = clouds.vertex.outage = Rejection("The image is too large.")
    for model in (f"aws/{SONNET}", "gcp/claude-sonnet-5", f"gcp/{GEMINI}", f"aws/{NOVA}"):
        with pytest.raises(openai.BadRequestError) as raised:
            ask(gpt(gateway), model)
        assert (raised.value.type, raised.value.body["message"]) == ("invalid_request_error", "The image is too large.")
        with pytest.raises(errors.ClientError) as raised:
            ask(gemini(gateway), model)
        assert (raised.value.status, raised.value.message) == ("INVALID_ARGUMENT", "The image is too large.")
