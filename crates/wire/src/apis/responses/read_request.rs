use super::referenced_id;
use crate::apis::DroppedFields;
use crate::apis::chat::read_request::{DROPPABLE, read_content, read_format, read_role, read_settings};
use crate::apis::chat::tools::{SEARCH_TOOL, add_tools, custom_arguments, qualified_name};
use crate::json::{Fields, Json, Result, refuse, unsupported};
use crate::neutral::{Conversation, Effort, Part, Role, ToolCall, ToolChoice, ToolResult};

const SUMMARY_REQUEST: &str = "This conversation is about to be replaced by a summary, from which you will go on working. Write \
    that summary now: the goal, the instructions, what is done, what is left, and every detail that you will need.";
/// No encrypted message is shorter.
const MIN_CIPHERTEXT_BYTES: usize = 80;

pub fn read(mut request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    request.skip(&["model", "stream", "stream_options"]);
    if request.get("include").is_some_and(|wanted| wanted.raw().contains("logprobs")) {
        return unsupported("field", "logprobs");
    }
    let mut text = request.take_object("text")?;
    let mut conversation = Conversation {
        max_output: request.take_scalar("max_output_tokens")?,
        format: read_format(text.take_object("format")?, dropped)?,
        ..read_settings(&mut request, dropped)?
    };
    text.finish(&["verbosity"], dropped)?;
    conversation.push(Role::System, read_content(request.take("instructions"), dropped)?);
    match request.take("input") {
        Some(items) if items.is_list() => {
            for item in items.list()? {
                add_item(item.fields()?, &mut conversation, dropped)?;
            }
        }
        text => conversation.push(Role::User, read_content(text, dropped)?),
    }
    request.finish(&[DROPPABLE, &["client_metadata", "include", "max_tool_calls", "truncation"]].concat(), dropped)?;
    Ok(conversation)
}

fn add_item(mut item: Fields, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    match referenced_id(&item) {
        Some(id) if id.starts_with("rs_") => return dropped.drop_signed_reasoning("reasoning"),
        Some(_) => return refuse("only the original provider can serve a stored item"),
        None => item.skip(&["id", "status", "parsed_arguments"]),
    }
    item.require_default("caller", r#"{"type":"direct"}"#)?;
    let is_run_by_client = item.take_string("execution")?.is_some_and(|execution| execution == "client");
    match item.take_string("type")?.as_deref().unwrap_or("message") {
        "message" => {
            conversation.push(read_role(&item.take_required("role")?)?, read_content(item.take("content"), dropped)?)
        }
        kind @ ("function_call" | "custom_tool_call") => {
            let name = qualified_name(item.take_string("namespace")?.as_deref(), &item.take_required("name")?);
            let arguments = match kind {
                "function_call" => item.take_required("arguments")?,
                _ => custom_arguments(&item.take_required("input")?),
            };
            add_call(&mut item, name, arguments, conversation)?;
        }
        "function_call_output" | "custom_tool_call_output" => {
            item.skip(&["name", "namespace"]);
            let content = read_content(item.take("output"), dropped)?;
            add_result(&mut item, content, conversation)?;
        }
        "additional_tools" => {
            item.skip(&["role"]);
            add_tools(item.take_list("tools")?, None, conversation, dropped)?;
        }
        "tool_search_call" if is_run_by_client => {
            let arguments = item.take("arguments").map_or(object! {}, Json::of).as_str().to_owned();
            add_call(&mut item, SEARCH_TOOL.into(), arguments, conversation)?;
        }
        "tool_search_output" => {
            let known = conversation.tools.len();
            add_tools(item.take_list("tools")?, None, conversation, dropped)?;
            let names: Vec<_> = conversation.tools[known..].iter().map(|tool| tool.name.clone()).collect();
            if is_run_by_client {
                let text = format!("These tools are now available: {}", Json::of(&names).as_str());
                add_result(&mut item, vec![Part::Text(text.into())], conversation)?;
            }
            conversation.loaded_tools.extend(names);
            item.skip(&["call_id"]);
        }
        "agent_message" => {
            item.skip(&["author", "recipient"]);
            let parts = item.take_list("content")?.into_iter().map(|part| read_agent_text(&part.fields()?));
            conversation.push(Role::User, parts.collect::<Result<_>>()?);
        }
        "compaction_trigger" => {
            dropped.approximate("compaction_trigger", "only OpenAI can compact a history")?;
            (conversation.is_compaction, conversation.tool_choice) = (true, ToolChoice::None);
            conversation.push(Role::User, vec![Part::Text(SUMMARY_REQUEST.into())]);
        }
        "configuration_update" => {
            conversation.effort =
                Effort::named(&item.take_object("reasoning")?.str_or_empty("effort")).or(conversation.effort);
        }
        kind @ ("tool_search_call" | "web_search_call" | "reasoning_deadline" | "current_time_reminder") => {
            return dropped.approximate(kind, format!("input item `{kind}` has no equivalent"));
        }
        "reasoning" => return dropped.drop_signed_reasoning("reasoning"),
        other => return unsupported("input item", other),
    }
    item.finish(&["phase"], dropped)
}

/// Reads a part of a message from another of Codex's agents. Codex may label plain text as encrypted.
fn read_agent_text(part: &Fields) -> Result<Part> {
    let payload = part.str_or_empty("encrypted_content");
    if payload.len() >= MIN_CIPHERTEXT_BYTES && !payload.contains(char::is_whitespace) {
        return refuse("only the original provider can read an agent's encrypted message");
    }
    Ok(Part::Text((part.str_or_empty("text") + &payload).into()))
}

fn add_call(item: &mut Fields, name: String, arguments: String, conversation: &mut Conversation) -> Result<()> {
    let call = ToolCall { id: item.take_required("call_id")?, name, arguments, signature: None };
    conversation.push(Role::Assistant, vec![Part::Call(call)]);
    Ok(())
}

fn add_result(item: &mut Fields, content: Vec<Part>, conversation: &mut Conversation) -> Result<()> {
    let result = ToolResult { call_id: item.take_required("call_id")?, content, ..Default::default() };
    conversation.push(Role::User, vec![Part::Result(result)]);
    Ok(())
}
