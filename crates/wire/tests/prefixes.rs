//! The prefix hashes that the scan gives the scheduler.

use serde_json::{Value, json};
use tidegate_policy::Prompt;
use tidegate_wire::{Api, scan};

fn prompt(api: Api, body: &str) -> Prompt {
    scan(api, body.as_bytes()).unwrap().prompt.as_deref().cloned().unwrap()
}

/// The estimated tokens of the longest prefix that `first` writes and `second` looks up.
fn shared(api: Api, first: &Value, second: &Value) -> f64 {
    let [first, second] = [first, second].map(|body| prompt(api, &body.to_string()));
    let written = first.prefixes.iter().filter(|prefix| prefix.is_written);
    let found = written.filter(|prefix| second.prefixes.iter().any(|other| other.hash == prefix.hash));
    found.map(|prefix| prefix.tokens).fold(0.0, f64::max)
}

fn words(count: usize) -> String {
    "word ".repeat(count)
}

fn marked(text: &str) -> Value {
    json!([{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}])
}

#[test]
fn the_next_turn_finds_the_last_although_the_mark_has_moved() {
    let system = |call| json!([{"type": "text", "text": format!("x-anthropic-billing-header: {call}")}]);
    let first = json!({"system": system(1), "messages": [{"role": "user", "content": marked(&words(1000))}]});
    let second = json!({"system": system(2), "messages": [
        {"role": "user", "content": words(1000)},
        {"role": "assistant", "content": "yes"},
        {"role": "user", "content": marked("go on")},
    ]});
    assert_eq!(shared(Api::Messages, &first, &second), prompt(Api::Messages, &first.to_string()).tokens);
}

#[test]
fn only_marked_prefixes_are_written_and_anthropic_needs_a_mark() {
    let body = |system| json!({"system": system, "messages": [{"role": "user", "content": words(1000)}]});
    let with_mark = body(marked(&words(500)));
    assert!((450.0..600.0).contains(&shared(Api::Messages, &with_mark, &with_mark)));
    assert!(scan(Api::Messages, body(json!("plain")).to_string().as_bytes()).unwrap().prompt.is_none());
}

#[test]
fn a_prefix_that_ends_inside_a_message_is_found() {
    let body = |question: &str| json!({"messages": [{"role": "user", "content": words(20_000) + question}]});
    assert!(shared(Api::Chat, &body("why?"), &body("how?")) > 15_000.0);
}

#[test]
fn whatever_comes_earlier_in_the_prompt_changes_the_hash() {
    let body = |tool: &str, image: &str, key: &str| {
        let image = json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{image}")}});
        let messages = json!([{"role": "user", "content": [image, {"type": "text", "text": words(2000)}]}]);
        json!({"messages": messages, "prompt_cache_key": key, "tools": [{"function": {"name": tool}}]})
    };
    let first = body("a", "AAAA", "k");
    assert!(shared(Api::Chat, &first, &first) > 2000.0);
    for other in [body("b", "AAAA", "k"), body("a", "BBBB", "k"), body("a", "AAAA", "other")] {
        assert!(shared(Api::Chat, &first, &other) < 20.0, "{}", other["tools"]);
    }
}

#[test]
fn the_order_of_fields_and_the_settings_do_not_matter() {
    let text = words(1000);
    let first = prompt(Api::Responses, &format!(r#"{{"instructions":"be brief","input":"{text}","temperature":0}}"#));
    let second = prompt(Api::Responses, &format!(r#"{{"input": "{text}", "instructions": "be brief"}}"#));
    let hashes = |prompt: &Prompt| prompt.prefixes.iter().map(|prefix| prefix.hash).collect::<Vec<_>>();
    assert_eq!(hashes(&first), hashes(&second));
}

#[test]
fn a_long_conversation_has_few_prefixes() {
    let messages: Vec<_> =
        (0..5000).map(|turn| json!({"role": "user", "content": marked(&turn.to_string())})).collect();
    assert!(prompt(Api::Messages, &json!({"messages": messages}).to_string()).prefixes.len() < 100);
}
