// Run by test_node.py under `tidegate run`, which sets the base URLs.
import assert from "node:assert/strict";
import test from "node:test";

import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

for (const name of ["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/);
}
const openai = new OpenAI({ apiKey: "sk-test" });
const anthropic = new Anthropic({ apiKey: "sk-test" });
const ask = { model: "sim", max_tokens: 100, messages: [{ role: "user", content: "Hello" }] };
const fault = (name) => ({ headers: { "x-sim-fault": name } });
const requests = async () => (await (await fetch(`${process.env.SIM_URL}/sim/stats`)).json()).requests;

async function drain(stream) {
  for await (const _ of await stream);
}

test("OpenAI: a call that fails twice is answered", async () => {
  const { data, response } = await openai.chat.completions.create(ask, fault("error*2")).withResponse();
  assert.match(data.choices[0].message.content, /^ok\./);
  assert.equal(response.headers.get("x-tidegate-attempts"), "3");
});

test("OpenAI: streamed tool calls", async () => {
  const tool = { name: "look_up", parameters: { type: "object" } };
  const chat = openai.chat.completions.stream({ ...ask, tools: [{ type: "function", function: tool }] }, fault("stream-error*1"));
  const [call] = (await chat.finalMessage()).tool_calls;
  assert.deepEqual(JSON.parse(call.function.arguments), { query: "tide" });
  const responses = openai.responses.stream({ model: "sim", input: "Hello", tools: [{ type: "function", ...tool }] });
  assert.equal((await responses.finalResponse()).output[0].name, "look_up");
});

test("Anthropic: a call, and a streamed tool call", async () => {
  assert.match((await anthropic.messages.create(ask, fault("overloaded*1"))).content[0].text, /^ok\./);
  const tools = [{ name: "look_up", input_schema: { type: "object" } }];
  const message = await anthropic.messages.stream({ ...ask, tools }, fault("stream-error*1")).finalMessage();
  assert.deepEqual(message.content[0].input, { query: "tide" });
});

for (const [vendor, api, sdk] of [
  ["OpenAI", openai.chat.completions, OpenAI],
  ["Anthropic", anthropic.messages, Anthropic],
]) {
  test(`${vendor}: a cut stream raises`, async () => {
    await assert.rejects(drain(api.create({ ...ask, stream: true }, fault("cut"))), /ended before/);
  });

  test(`${vendor}: final errors are typed and not multiplied`, async () => {
    const before = await requests();
    await assert.rejects(api.create(ask, fault("bad-key")), sdk.AuthenticationError);
    await assert.rejects(api.create(ask, fault("error")), sdk.InternalServerError);
    assert.equal((await requests()) - before, 1 + 5);
  });
}
