// Run by test_resume.py. Makes 200 calls, each built from the last answer. Half of them are streamed.
import assert from "node:assert/strict";

import OpenAI from "openai";

assert.match(process.env.OPENAI_BASE_URL ?? "", /^http:\/\/127\.0\.0\.1:/);
const openai = new OpenAI({ apiKey: "sk-test" });

let text = "start";
for (let call = 1; call <= 200; call++) {
  const request = { model: "gpt-5.4-mini", messages: [{ role: "user", content: `call ${call} after ${text}` }] };
  const completion = await (call % 2
    ? openai.chat.completions.create(request)
    : openai.chat.completions.stream(request).finalChatCompletion());
  text = completion.choices[0].message.content;
  console.log(text);
}
