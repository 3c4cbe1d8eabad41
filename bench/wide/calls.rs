//! `calls COUNT` sends the conversation in `messages.json` that often, to the provider in `OPENAI_BASE_URL`.

use anyhow::Context;
use tidegate::{Message, OpenAIBackend, Request};

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let count: usize = std::env::args().nth(1).context("how many calls?")?.parse()?;
    let mut messages: Vec<Message> = serde_json::from_slice(&std::fs::read("messages.json")?)?;
    let backend = OpenAIBackend::new("m")?;
    for number in 0..count {
        messages.push(Message::user("x".repeat(1 + number % 9 * 70)));
        anyhow::ensure!(!backend.complete(Request::new(&messages)).await?.text.is_empty(), "an empty answer");
        messages.pop();
    }
    Ok(())
}
