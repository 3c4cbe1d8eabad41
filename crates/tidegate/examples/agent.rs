//! A four-call agent: plan, use a tool, summarise, verify. It reads `OPENAI_API_KEY` and `OPENAI_BASE_URL`.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tidegate::{
    Backend, Effect, Error, Event, Message, Need, OpenAIBackend, Request, RetryPolicy, Scope, Service, with_retry,
    with_timeout,
};

#[derive(Deserialize)]
struct Lookup {
    query: String,
}

async fn tide_table(query: &str) -> Result<String, Error> {
    Ok(format!("{query}: high water at 06:12 and 18:40"))
}

async fn summarise(llm: &Backend, messages: &[Message]) -> Result<Message, Error> {
    let mut chat = llm.chat(messages);
    while let Some(event) = chat.next().await {
        match event? {
            Event::Text(text) => print!("{text}"),
            Event::ToolCall(_) => {}
            Event::End(reply) => return Ok(reply.message),
        }
    }
    unreachable!("a stream ends with `End` or an error")
}

async fn agent(llm: &Backend, almanac: &Service, question: &str) -> anyhow::Result<()> {
    let mut messages = vec![Message::user(format!("Plan how to answer, in one line: {question}"))];
    let plan = llm.complete(&messages).await?;
    println!("plan: {}", plan.text);

    messages.extend([plan.message, Message::user("Look it up.")]);
    let schema = json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
    let request = Request::new(&messages).tool("tide_table", "Tide times", schema).set("tool_choice", "required");
    let asked = llm.complete(request).await?;
    messages.push(asked.message);
    for call in &asked.tool_calls {
        let Lookup { query } = call.parse()?;
        let found = almanac.call(Effect::None, |_| tide_table(&query)).await?;
        println!("tool: {found}");
        messages.push(Message::tool_result(call, found));
    }

    // If its stream breaks, this node runs again as a whole.
    print!("summary: ");
    let node = || with_timeout(Duration::from_secs(300), summarise(llm, &messages));
    let summary = with_retry(RetryPolicy::default(), node).await?;

    messages.extend([summary, Message::user("Does the summary agree with the tool's result?")]);
    println!("\nverdict: {}", llm.complete(&messages).await?.text);
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let llm = OpenAIBackend::new("gpt-5.4-mini")?;
    let almanac = Service::builder("almanac").rpm(60).build()?;
    let reservation =
        Scope::current().agent("harbour")?.run(llm.reserve(Need { calls: Some(4), tokens: Some(4000) })).await?;
    reservation.run(agent(&llm, &almanac, "When is high water?")).await
}
