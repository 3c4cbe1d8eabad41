//! Helpers for inspecting and editing the earlier turns in a request.
//!
//! A request is *bound* if it holds something that only the account or model that served those turns can use.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use crate::json::{Fields, Json, Node, Result};

pub(crate) const FILE: &str = "an uploaded file";
pub(crate) const HOSTED_TOOL: &str = "a provider-run tool";
pub(crate) const COMPACTION: &str = "a compacted history";

/// Builds searchers that match JSON strings exactly or by prefix.
pub(crate) fn finders(exact: &[&[&str]], prefixes: &[&str]) -> Vec<Finder<'static>> {
    let exact = exact.concat().into_iter().map(|word| format!("\"{word}\""));
    exact.chain(prefixes.iter().map(|word| format!("\"{word}"))).map(|word| Finder::new(&word).into_owned()).collect()
}

/// Every bound request contains at least one of these strings, so a body with none of them need not be parsed.
pub(crate) type Markers = LazyLock<Vec<Finder<'static>>>;

/// `Ok(true)` means that the history holds signed reasoning. `Err` names what binds the request to an account.
pub(crate) type BindingResult<T = bool> = std::result::Result<T, &'static str>;

pub(crate) fn bound_if(found: bool, what: &'static str) -> BindingResult<()> {
    if found { Err(what) } else { Ok(()) }
}

pub(crate) fn bound_if_any_field(request: &Fields, names: &[&'static str]) -> BindingResult<()> {
    names.iter().try_for_each(|name| bound_if(request.has(name), name))
}

pub(crate) fn has_type_prefix(fields: &Fields, prefixes: &[&str]) -> bool {
    let kind = fields.str_or_empty("type");
    prefixes.iter().any(|prefix| kind.starts_with(prefix))
}

pub(crate) fn to_object(fields: &Fields) -> Json {
    fields.0.iter().fold(object! {}, |object, (key, value)| object.with(key, Json::verbatim(*value)))
}

/// Copies `parent`, with `edit` replacing or removing each object in its list `name`. `None` if that empties the list.
/// `edit` also gets the object's index.
pub(crate) fn filter_map_list(
    parent: &Fields,
    name: &str,
    mut edit: impl FnMut(usize, Fields) -> Result<Option<Json>>,
) -> Result<Option<Json>> {
    let mut object = object! {};
    for (key, value) in &parent.0 {
        if key != name || !value.is_list() || value.is_blank() {
            object = object.with(key, Json::verbatim(*value));
            continue;
        }
        let mut kept = Vec::new();
        for (index, item) in value.list()?.into_iter().enumerate() {
            kept.extend(edit(index, item.fields()?)?);
        }
        if kept.is_empty() {
            return Ok(None);
        }
        object = object.with(key, kept);
    }
    Ok(Some(object))
}

/// Copies a request without the content blocks that match `is_removed` in its first `messages` messages.
pub(crate) fn without_blocks(
    request: &Fields,
    messages: usize,
    is_removed: fn(&Fields) -> bool,
) -> Result<Option<Json>> {
    filter_map_list(request, "messages", |index, message| {
        let is_kept = |block: &Fields| index >= messages || !is_removed(block);
        filter_map_list(&message, "content", |_, block| Ok(is_kept(&block).then(|| to_object(&block))))
    })
}

/// The last text of the final message in the list, if that message is the user's and holds only text.
pub(crate) fn last_message_text(messages: Node) -> Option<Node> {
    let message = messages.list().ok()?.pop()?.fields().ok()?;
    let content = message.get("content").filter(|_| message.str_or_empty("role") == "user")?;
    if content.is_text() { Some(content) } else { last_text(&message.objects("content")) }
}

/// The text of the last part, if every part is text.
pub(crate) fn last_text<'a>(parts: &[Fields<'a>]) -> Option<Node<'a>> {
    let is_text = |part: &Fields| {
        part.get("text").is_some() && matches!(part.str_or_empty("type").as_str(), "" | "text" | "input_text")
    };
    parts.last()?.get("text").filter(|_| parts.iter().all(is_text))
}
