// An agent on the AI SDK's default settings. Usage: node ai-sdk.js PROVIDER URL MODEL TASK
import { readFile, writeFile } from "node:fs/promises";
import { jsonSchema, stepCountIs, streamText, tool } from "ai";

const [provider, url, model, prompt] = process.argv.slice(2);
const settings = (version) => ({ baseURL: `${url}/${version}`, apiKey: process.env.API_KEY });
const providers = {
  chat: async () => (await import("@ai-sdk/openai")).createOpenAI(settings("v1")).chat,
  responses: async () => (await import("@ai-sdk/openai")).createOpenAI(settings("v1")).responses,
  anthropic: async () => (await import("@ai-sdk/anthropic")).createAnthropic(settings("v1")),
  google: async () => (await import("@ai-sdk/google")).createGoogle(settings("v1beta")),
};
const strings = (...names) =>
  jsonSchema({
    $schema: "http://json-schema.org/draft-07/schema#",
    type: "object",
    properties: Object.fromEntries(names.map((name) => [name, { type: "string" }])),
    required: names,
    additionalProperties: false,
  });

const result = streamText({
  model: (await providers[provider]())(model),
  system: "You edit files.",
  prompt,
  stopWhen: stepCountIs(20),
  tools: {
    read_file: tool({
      description: "Reads a file.",
      inputSchema: strings("file_path"),
      execute: ({ file_path }) => readFile(file_path, "utf8"),
    }),
    edit_file: tool({
      description: "Replaces text in a file.",
      inputSchema: strings("file_path", "old_string", "new_string"),
      execute: async ({ file_path, old_string, new_string }) => {
        await writeFile(file_path, (await readFile(file_path, "utf8")).replace(old_string, new_string));
        return { edited: true };
      },
    }),
  },
  onError: ({ error }) => {
    console.error(String(error?.message ?? JSON.stringify(error)));
    process.exitCode = 1;
  },
});
console.log(await result.text);
