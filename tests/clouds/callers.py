"""The vendors' SDKs as Tidegate's callers use them, and as they call each cloud themselves. None of them retries."""

import anthropic
import boto3
import openai
from botocore.config import Config
from google import genai
from google.oauth2.credentials import Credentials
from helpers import MESSAGES

from clouds.mocks.iam import REGION
from clouds.mocks.tokens import CLOUD_PLATFORM
from clouds.mocks.vertex import PROJECT

CALLER_KEY = "caller-key-3f9a1c77d2e04b58"
ANSWER = "A side answer."
QUESTION = {"max_tokens": 100, "messages": MESSAGES}
ONCE = {"max_retries": 0, "timeout": 30}


def claude(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key=CALLER_KEY, **ONCE)


def gpt(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=CALLER_KEY, **ONCE)


def gemini(gateway):
    return genai.Client(api_key=CALLER_KEY, http_options={"base_url": gateway.url})


def anthropic_bedrock(bedrock, key=None):
    key = key or bedrock.iam.issue()
    keys = {"aws_access_key": key.id, "aws_secret_key": key.secret, "aws_session_token": key.token}
    return anthropic.AnthropicBedrock(base_url=bedrock.url, aws_region=REGION, **keys, **ONCE)


def boto(service, server, key):
    keys = {"aws_access_key_id": key.id, "aws_secret_access_key": key.secret, "aws_session_token": key.token}
    config = Config(retries={"total_max_attempts": 1})
    return boto3.client(service, REGION, endpoint_url=server.url, config=config, **keys)


def anthropic_vertex(vertex, region="global", credentials=None):
    credentials = credentials or Credentials(vertex.tokens.issue(CLOUD_PLATFORM))
    place = {"base_url": f"{vertex.url}/v1", "project_id": PROJECT, "region": region}
    return anthropic.AnthropicVertex(credentials=credentials, **place, **ONCE)


def genai_vertex(vertex):
    credentials, options = Credentials(vertex.tokens.issue(CLOUD_PLATFORM)), {"base_url": vertex.url}
    return genai.Client(
        vertexai=True, project=PROJECT, location="global", credentials=credentials, http_options=options
    )


def ask(client, model, stream=False, **fields):
    """Returns the text of the answer that an Anthropic, OpenAI or Gemini client gets."""
    if isinstance(client, genai.Client):
        call = {"model": model, "contents": MESSAGES[0]["content"], **fields}
        replies = client.models.generate_content_stream(**call) if stream else [client.models.generate_content(**call)]
        return "".join(reply.text or "" for reply in replies)
    if isinstance(client, openai.OpenAI):
        call = {"model": model, "messages": MESSAGES} | fields
        if not stream:
            return client.chat.completions.create(**call).choices[0].message.content
        chunks = client.chat.completions.create(**call, stream=True)
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    messages, call = client.beta.messages if "betas" in fields else client.messages, QUESTION | fields
    if not stream:
        return messages.create(model=model, **call).content[-1].text
    with messages.stream(model=model, **call) as events:
        return events.get_final_message().content[-1].text
