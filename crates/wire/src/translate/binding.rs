//! Finds what binds a request to the account or the model that served its earlier turns.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::generate::read::take_objects;
use super::node::{Fields, Node};
use crate::Api;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    Free,
    /// Stored ids, files, server state or provider-run tools, which only the original account can use.
    Account(&'static str),
    /// Signed or encrypted reasoning.
    Reasoning,
}

const FILE: &str = "an uploaded file";
const HOSTED_TOOL: &str = "a provider-run tool";
const COMPACTION: &str = "a compacted history";

/// Where compatible servers keep signed reasoning in a chat message or tool call.
pub(super) const CHAT_SIGNATURES: [&str; 3] = ["extra_content", "reasoning_details", "thinking_blocks"];
const RESPONSES_STATE: &[&str] = &["previous_response_id", "conversation", "prompt", "background"];
const RESPONSES_TOOLS: &[&str] = &["web_search", "file_search", "code_interpreter", "image_generation", "mcp"];
const MESSAGES_STATE: &[&str] = &["container", "thread", "resumption", "fallback_credit_token", "mcp_servers"];
const MESSAGES_TOOLS: &[&str] = &["web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_"];
const GEMINI_TOOLS: &[&str] = &[
    "googleSearch",
    "googleSearchRetrieval",
    "googleMaps",
    "codeExecution",
    "urlContext",
    "fileSearch",
    "retrieval",
    "mcpServers",
];

/// Builds searchers that match JSON strings exactly or by prefix.
fn finders(exact: &[&[&str]], prefixes: &[&str]) -> Vec<Finder<'static>> {
    let exact = exact.concat().into_iter().map(|word| format!("\"{word}\""));
    exact.chain(prefixes.iter().map(|word| format!("\"{word}"))).map(|word| Finder::new(&word).into_owned()).collect()
}

/// Strings that a bound request must contain. A body with none of them is not parsed.
type Markers = LazyLock<Vec<Finder<'static>>>;
static CHAT_MARKERS: Markers =
    Markers::new(|| finders(&[&CHAT_SIGNATURES, &["file_id", "audio", "web_search_options"]], &[]));
static RESPONSES_MARKERS: Markers = Markers::new(|| {
    finders(&[RESPONSES_STATE, &["id", "file_id", "encrypted_content", "environment"]], RESPONSES_TOOLS)
});
static MESSAGES_MARKERS: Markers = Markers::new(|| {
    let blocks = ["file_id", "signature", "redacted_thinking", "compaction", "server_tool_use", "mcp_tool_use"];
    finders(&[MESSAGES_STATE, &blocks], MESSAGES_TOOLS)
});
static INTERACTIONS_MARKERS: Markers =
    Markers::new(|| finders(&[&["previous_interaction_id", "continuation_token", "cached_content", "uri"]], &[]));
static GEMINI_MARKERS: Markers = Markers::new(|| {
    finders(
        &[&["retrieval", "codeExecution", "code_execution"]],
        &["cached", "file", "google", "url", "mcp", "thought"],
    )
});

/// `Ok` says whether the history holds signed reasoning. `Err` names what binds the request to an account.
type BindingResult = Result<bool, &'static str>;

pub fn binding_of(api: Api, body: &[u8]) -> Binding {
    let (markers, inspect): (&Markers, fn(Fields) -> BindingResult) = match api {
        Api::Chat => (&CHAT_MARKERS, chat),
        Api::Responses => (&RESPONSES_MARKERS, responses),
        Api::Messages => (&MESSAGES_MARKERS, messages),
        Api::Generate => (&GEMINI_MARKERS, generate),
        Api::Interactions => (&INTERACTIONS_MARKERS, |_| Err("an earlier interaction or an uploaded file")),
        _ => return Binding::Free,
    };
    if !markers.iter().any(|marker| marker.find(body).is_some()) {
        return Binding::Free;
    }
    match Node::parse(body).and_then(Node::fields).map_or(Ok(false), inspect) {
        Ok(false) => Binding::Free,
        Ok(true) => Binding::Reasoning,
        Err(what) => Binding::Account(what),
    }
}

fn bound_if(found: bool, what: &'static str) -> Result<(), &'static str> {
    if found { Err(what) } else { Ok(()) }
}

fn bound_if_any_field(request: &Fields, names: &[&'static str]) -> Result<(), &'static str> {
    names.iter().try_for_each(|name| bound_if(request.has(name), name))
}

fn has_type_prefix(fields: &Fields, prefixes: &[&str]) -> bool {
    let kind = fields.str_or_empty("type");
    prefixes.iter().any(|prefix| kind.starts_with(prefix))
}

fn chat(request: Fields) -> BindingResult {
    bound_if(request.has("web_search_options"), HOSTED_TOOL)?;
    let is_signed = |fields: &Fields| CHAT_SIGNATURES.iter().any(|name| fields.has(name));
    let mut signed = false;
    for message in request.objects("messages") {
        bound_if(message.has("audio"), "stored audio")?;
        bound_if(message.objects("content").iter().any(|part| part.at(&["file", "file_id"]).is_some()), FILE)?;
        signed |= is_signed(&message) || message.objects("tool_calls").iter().any(is_signed);
    }
    Ok(signed)
}

fn responses(request: Fields) -> BindingResult {
    bound_if_any_field(&request, RESPONSES_STATE)?;
    for tool in request.objects("tools") {
        let in_container = tool.at(&["environment", "type"]).is_some_and(|kind| kind.raw().contains("container"));
        bound_if(in_container || has_type_prefix(&tool, RESPONSES_TOOLS), HOSTED_TOOL)?;
    }
    let mut signed = false;
    for item in request.objects("input") {
        match item.str_or_empty("type").as_str() {
            "reasoning" if item.has("encrypted_content") => signed = true,
            "reasoning" | "item_reference" | "" => bound_if(item.has("id") && !item.has("role"), "a stored item")?,
            "compaction" => return Err(COMPACTION),
            _ => bound_if(has_type_prefix(&item, RESPONSES_TOOLS), HOSTED_TOOL)?,
        }
        let mut parts = item.objects("content").into_iter().chain(item.objects("output"));
        bound_if(parts.any(|part| part.has("file_id")) || item.at(&["output", "file_id"]).is_some(), FILE)?;
    }
    Ok(signed)
}

pub(super) fn is_signed_block(block: &Fields) -> bool {
    let kind = block.str_or_empty("type");
    kind == "redacted_thinking" || (kind == "thinking" && block.has("signature"))
}

fn messages(request: Fields) -> BindingResult {
    bound_if_any_field(&request, MESSAGES_STATE)?;
    bound_if(request.objects("tools").iter().any(|tool| has_type_prefix(tool, MESSAGES_TOOLS)), HOSTED_TOOL)?;
    let is_file = |block: &Fields| block.has("file_id") || block.at(&["source", "file_id"]).is_some();
    let mut signed = false;
    for block in request.objects("messages").iter().flat_map(|message| message.objects("content")) {
        bound_if(is_file(&block) || block.objects("content").iter().any(is_file), FILE)?;
        bound_if(has_type_prefix(&block, &["server_tool_use", "mcp_tool_use"]), HOSTED_TOOL)?;
        bound_if(has_type_prefix(&block, &["compaction"]), COMPACTION)?;
        signed |= is_signed_block(&block);
    }
    Ok(signed)
}

fn generate(request: Fields) -> BindingResult {
    let mut request = request.camel_cased();
    bound_if_any_field(&request, &["cachedContent"])?;
    for tool in take_objects(&mut request, "tools").unwrap_or_default() {
        bound_if(GEMINI_TOOLS.iter().any(|name| tool.has(name)), HOSTED_TOOL)?;
    }
    let is_upload = |part: &Fields| {
        let uri = part.clone().object("fileData").unwrap_or_default().camel_cased().str_or_empty("fileUri");
        !uri.is_empty() && (!uri.starts_with("http") || uri.contains("generativelanguage.googleapis.com"))
    };
    let mut signed = false;
    for name in ["systemInstruction", "contents"] {
        for mut content in take_objects(&mut request, name).unwrap_or_default() {
            for part in take_objects(&mut content, "parts").unwrap_or_default() {
                bound_if(is_upload(&part), FILE)?;
                signed |= part.has("thoughtSignature");
            }
        }
    }
    Ok(signed)
}
