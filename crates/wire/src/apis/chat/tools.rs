//! Reads the tools of a chat or Responses request. Each becomes a function, since every API has those.

use crate::apis::DroppedFields;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{CallerTool, Conversation, Tool, ToolCall, ToolKind};

/// The function that stands for a tool search that the client runs.
pub const SEARCH_TOOL: &str = "tool_search";
/// A namespace's name is copied for each of its tools.
const MAX_NAMESPACE_BYTES: usize = 256;
/// Tools that the client runs, and whose parameters only OpenAI's models know.
const CLIENT_TOOLS: &[&str] = &["apply_patch", "computer", "local_shell", "shell"];

pub fn qualified_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        // This is the namespace of tools that have none.
        None | Some("" | "functions") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

/// The arguments of the function that stands for a custom tool, whose input is free text.
pub fn custom_arguments(input: &str) -> String {
    object! {"input": input}.as_str().to_owned()
}

/// The reverse of `custom_arguments`. If the model named the parameter differently, the tool gets all its arguments.
pub fn custom_input(call: &ToolCall) -> String {
    let arguments = Fields::parse(call.arguments.as_bytes()).unwrap_or_default();
    arguments.get("input").and_then(|input| input.text().ok()).unwrap_or_else(|| call.arguments.clone())
}

/// A tool's type and fields. Chat nests the fields under the type's name, and Responses has them at the top level.
pub fn typed_fields(node: Node<'_>) -> Result<(String, Fields<'_>)> {
    let mut fields = node.fields()?;
    let kind = fields.take_string("type")?.unwrap_or("function".into());
    let nested = fields.take_object(&kind)?;
    fields.0.extend(nested.0);
    Ok((kind, fields))
}

fn custom_parameters(mut format: Fields) -> Result<Json> {
    let nested = format.take_object("grammar")?;
    format.0.extend(nested.0);
    let mut description = "The tool's whole input, as plain text.".to_owned();
    if format.has("definition") {
        let (syntax, definition) = (format.str_or_empty("syntax"), format.str_or_empty("definition"));
        description += &format!(" It must match this {syntax} grammar:\n{definition}");
    }
    let properties = object! {"input": object! {"type": "string", "description": description}};
    Ok(object! {"type": "object", "properties": properties, "required": ["input"]})
}

pub fn add_tools(
    nodes: Vec<Node>,
    namespace: Option<&str>,
    conversation: &mut Conversation,
    dropped: &mut DroppedFields,
) -> Result<()> {
    for node in nodes {
        let (type_name, mut fields) = typed_fields(node)?;
        let is_from_library = dropped.native_api.is_some();
        let (kind, name, parameters) = match type_name.as_str() {
            "function" => (ToolKind::Function, fields.take_required("name")?, fields.take("parameters").map(Json::of)),
            other if is_from_library || CLIENT_TOOLS.iter().any(|tool| other.starts_with(tool)) => {
                return unsupported("tool", other);
            }
            "custom" => {
                let parameters = custom_parameters(fields.take_object("format")?)?;
                (ToolKind::Custom, fields.take_required("name")?, Some(parameters))
            }
            "tool_search" if fields.take_string("execution")?.is_some_and(|execution| execution == "client") => {
                (ToolKind::Search, SEARCH_TOOL.into(), fields.take("parameters").map(Json::of))
            }
            "namespace" if namespace.is_none() => {
                let name = fields.take_required("name")?;
                if name.len() > MAX_NAMESPACE_BYTES {
                    return refuse(format!("a namespace's name is over {MAX_NAMESPACE_BYTES} bytes"));
                }
                add_tools(fields.take_list("tools")?, Some(&name), conversation, dropped)?;
                continue;
            }
            other => {
                dropped.drop_provider_tool(other)?;
                continue;
            }
        };
        let tool = Tool {
            name: qualified_name(namespace, &name),
            description: fields.take_text("description")?,
            parameters,
            strict: fields.take_scalar("strict")? == Some(true),
            is_deferred: fields.take_scalar("defer_loading")? == Some(true),
        };
        if kind != ToolKind::Function || namespace.is_some() {
            let namespace = namespace.map(str::to_owned);
            let asks_for_encryption =
                tool.parameters.as_ref().is_some_and(|schema| schema.as_str().contains(r#""encrypted":true"#));
            conversation
                .caller_tools
                .insert(tool.name.clone(), CallerTool { name, namespace, kind, asks_for_encryption });
        }
        if fields.take_allows_direct_calls(dropped)? {
            conversation.tools.push(tool);
        }
        fields.finish(&["cache_control", "output_schema"], dropped)?;
    }
    Ok(())
}
