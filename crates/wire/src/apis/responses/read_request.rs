use crate::apis::DroppedFields;
use crate::apis::chat::read_request::{DROPPABLE, read_content, read_format, read_role, read_settings};
use crate::json::{Fields, Result, unsupported};
use crate::neutral::{Conversation, Part, Role, ToolCall, ToolResult};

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
    item.skip(&["id", "status", "parsed_arguments"]);
    item.require_default("caller", r#"{"type":"direct"}"#)?;
    match item.take_string("type")?.as_deref().unwrap_or("message") {
        "message" => {
            conversation.push(read_role(&item.take_required("role")?)?, read_content(item.take("content"), dropped)?)
        }
        "function_call" => {
            let (id, name) = (item.take_required("call_id")?, item.take_required("name")?);
            let call = ToolCall { id, name, arguments: item.take_required("arguments")?, signature: None };
            conversation.push(Role::Assistant, vec![Part::Call(call)]);
        }
        "function_call_output" => {
            item.skip(&["name"]);
            let (call_id, content) = (item.take_required("call_id")?, read_content(item.take("output"), dropped)?);
            conversation.push(Role::User, vec![Part::Result(ToolResult { call_id, content, ..Default::default() })]);
        }
        "reasoning" => return dropped.drop_signed_reasoning("reasoning"),
        other => return unsupported("input item", other),
    }
    item.finish(&["phase"], dropped)
}
