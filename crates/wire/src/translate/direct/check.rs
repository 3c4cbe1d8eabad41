//! Validates a library request before it is sent, and names the invalid field.

use crate::Api;
use crate::json::{Fields, Node};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

/// An invalid field in a request. It never quotes the field's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidationError {
    pub field: String,
    pub problem: String,
}

impl ValidationError {
    pub fn new(field: impl Into<String>, problem: impl Into<String>) -> ValidationError {
        ValidationError { field: field.into(), problem: problem.into() }
    }
}

type Checked<T = ()> = Result<T, ValidationError>;

fn require(is_ok: bool, field: &str, problem: &str) -> Checked {
    if is_ok { Ok(()) } else { Err(ValidationError::new(field, problem)) }
}

fn require_string(fields: &Fields, name: &str) -> Checked {
    require(fields.get(name).is_some_and(Node::is_text), name, "must be a string")
}

fn require_name(fields: &Fields, name: &str) -> Checked {
    let is_name = fields.get(name).is_some_and(|node| node.is_text() && !node.is_blank());
    require(is_name, name, "must be a string that is not empty")
}

/// Checks the object `node`, and prefixes the field name in any error with `path`.
fn check_object(node: Option<Node>, path: impl Fn() -> String, check: impl Fn(&Fields) -> Checked) -> Checked {
    let fields =
        node.and_then(|node| node.fields().ok()).ok_or_else(|| ValidationError::new(path(), "must be an object"))?;
    check(&fields).map_err(|error| ValidationError { field: format!("{}.{}", path(), error.field), ..error })
}

/// Checks a list of objects, and returns its length.
fn check_each(list: Option<Node>, field: &str, check: impl Fn(&Fields) -> Checked) -> Checked<usize> {
    let items = list.map_or(Ok(Vec::new()), Node::list).map_err(|_| ValidationError::new(field, "must be a list"))?;
    for (index, item) in items.iter().enumerate() {
        check_object(Some(*item), || format!("{field}[{index}]"), &check)?;
    }
    Ok(items.len())
}

pub(super) fn messages(list: Node, api: Api) -> Checked {
    require(
        check_each(Some(list), "messages", |fields| check_message(fields, api))? > 0,
        "messages",
        "must not be empty",
    )
}

fn check_message(message: &Fields, api: Api) -> Checked {
    let role = message.str_or_empty("role");
    require(ROLES.contains(&role.as_str()), "role", "must be system, developer, user, assistant or tool")?;
    if role == "tool" {
        require_name(message, "tool_call_id")?;
    }
    check_each(message.get("tool_calls"), "tool_calls", |call| {
        require_name(call, "id")?;
        check_function(call, |function| require_string(function, "arguments"))
    })?;
    match message.get("content") {
        Some(content) if content.is_text() => Ok(()),
        Some(content) if content.is_list() => {
            check_each(Some(content), "content", |fields| check_part(fields, api)).map(drop)
        }
        None if role == "assistant" && (message.has("tool_calls") || message.has("refusal")) => Ok(()),
        _ => Err(ValidationError::new("content", "must be a string or a list of parts")),
    }
}

fn check_part(part: &Fields, api: Api) -> Checked {
    match part.str_or_empty("type").as_str() {
        "text" => require_string(part, "text"),
        "image_url" => check_object(part.get("image_url"), || "image_url".into(), |image| require_name(image, "url")),
        // Gemini's and Converse's own parts have no type.
        _ if matches!(api, Api::Generate | Api::Converse) => Ok(()),
        _ => require_name(part, "type"),
    }
}

/// Checks a tool or tool call of type `function`. Other types are left for the provider to validate.
fn check_function(parent: &Fields, check: impl Fn(&Fields) -> Checked) -> Checked {
    if parent.has("type") && parent.str_or_empty("type") != "function" {
        return Ok(());
    }
    let check_fields = |function: &Fields| require_name(function, "name").and_then(|()| check(function));
    check_object(parent.get("function"), || "function".into(), check_fields)
}

pub(super) fn options(options: &Fields) -> Checked {
    for (name, value) in &options.0 {
        let number = value.raw().parse::<f64>().unwrap_or(f64::NAN);
        let (is_ok, problem) = match &**name {
            "model" | "messages" | "stream" => (false, "is set by the backend"),
            "n" => (number == 1.0, "must be 1; make one call for each answer"),
            "temperature" => (number >= 0.0, "must be a number, and not negative"),
            "top_p" => ((0.0..=1.0).contains(&number), "must be a number from 0 to 1"),
            "max_tokens" | "max_completion_tokens" => {
                (value.raw().parse::<u64>().is_ok_and(|count| count > 0), "must be a whole number above zero")
            }
            "response_format" => (value.is_object(), "must be an object"),
            "stop" => (value.is_text() || value.is_list(), "must be a string or a list of them"),
            _ => continue,
        };
        require(is_ok, name, problem)?;
    }
    check_each(options.get("tools"), "tools", |tool| check_function(tool, |_| Ok(()))).map(drop)
}
