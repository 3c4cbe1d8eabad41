use crate::apis::chat::write_request::{cache_key, json_mode_hint, result_text, strict_if_possible};
use crate::apis::common::schema;
use crate::apis::common::target::{COMMON_MEDIA_TYPES, check_media, sampling, tool_choice_to_send};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Result, non_empty};
use crate::neutral::{Conversation, Effort, Format, Media, Part, Role, Text, Tool, ToolChoice, ToolResult, Turn};
use crate::rules::Rule;

/// OpenAI rejects a lower output cap.
const MIN_OUTPUT_TOKENS: u64 = 16;

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let mut input: Vec<_> = json_mode_hint(conversation).into_iter().collect();
    for turn in &conversation.turns {
        add_turn(turn, &mut input)?;
    }
    let tools = conversation.tools.iter().map(|tool| self::tool(tool, dropped)).collect::<Result<Vec<_>>>()?;
    let tool_choice = tool_choice_to_send(conversation)?.and_then(|choice| match choice {
        ToolChoice::Auto => None,
        ToolChoice::None => Some(Json::of("none")),
        ToolChoice::Required => Some(Json::of("required")),
        ToolChoice::Named(name) => Some(object! {"type": "function", "name": name}),
    });
    let format = match &conversation.format {
        Format::Text => None,
        Format::AnyJson => Some(object! {"type": "json_object"}),
        Format::Schema { schema, strict } => {
            let (schema, strict) = strict_if_possible(schema.clone(), *strict, dropped);
            Some(object! {"type": "json_schema", "name": "response", "schema": schema, "strict": strict.is_some()})
        }
    };
    let (temperature, top_p) = sampling(conversation, !plan.rules.has(Rule::RejectsSampling), dropped);
    Ok(object! {
        "model": plan.model,
        "input": input,
        "tools": non_empty(&tools),
        "tool_choice": tool_choice,
        "parallel_tool_calls": (conversation.forbids_parallel_calls && !tools.is_empty()).then_some(false),
        "text": format.map(|format| object! {"format": format}),
        "reasoning": conversation.effort.map(Effort::name).map(|effort| object! {"effort": effort}),
        "max_output_tokens": conversation.max_output.map(|cap| cap.max(MIN_OUTPUT_TOKENS)),
        "temperature": temperature,
        "top_p": top_p,
        // The caller did not ask this vendor to keep the conversation.
        "store": false,
        "include": plan.rules.has(Rule::PrefersResponses).then_some(["reasoning.encrypted_content"]),
        "prompt_cache_key": cache_key(conversation, plan),
        "stream": plan.streamed.then_some(true),
    })
}

fn add_turn(turn: &Turn, input: &mut Vec<Json>) -> Result<()> {
    let is_content = |part: &Part| matches!(part, Part::Text(_) | Part::Media(_));
    for group in turn.parts.chunk_by(|one, next| is_content(one) && is_content(next)) {
        match (&group[0], turn.role) {
            (Part::Call(call), _) => input.push(
                object! {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments},
            ),
            (Part::Result(result), _) => input.push(tool_output(result)?),
            (Part::Reasoning(reasoning), _) => input.extend(reasoning.list_at("reasoning_items")),
            (Part::Native(item), _) => input.push(item.clone()),
            (_, Role::User) => input.push(object! {"role": "user", "content": content(group)?}),
            (_, role) => {
                let text = Text::join(group.iter().filter_map(Part::text), "\n\n");
                let role = if role == Role::System { "developer" } else { "assistant" };
                input.push(object! {"role": role, "content": text});
            }
        }
    }
    Ok(())
}

fn content(parts: &[Part]) -> Result<Vec<Json>> {
    let convert = |part: &Part| {
        let Part::Media(media) = part else { return Ok(object! {"type": "input_text", "text": part.text()}) };
        check_media(media, COMMON_MEDIA_TYPES)?;
        Ok(match media {
            _ if !media.is_pdf() => object! {"type": "input_image", "image_url": media.url(), "detail": "auto"},
            Media::Url { url, .. } => object! {"type": "input_file", "file_url": url},
            Media::Inline { .. } => {
                object! {"type": "input_file", "filename": "document.pdf", "file_data": media.url()}
            }
        })
    };
    parts.iter().map(convert).collect()
}

fn tool_output(result: &ToolResult) -> Result<Json> {
    let media: Vec<_> = result.content.iter().filter(|part| part.text().is_none()).cloned().collect();
    let text = result_text(result);
    let output = match media.is_empty() {
        true => Json::of(text),
        false => Json::of(content(&[Vec::from_iter((!text.is_empty()).then_some(Part::Text(text))), media].concat())?),
    };
    Ok(object! {"type": "function_call_output", "call_id": result.call_id, "output": output})
}

fn tool(tool: &Tool, dropped: &mut DroppedFields) -> Result<Json> {
    let (parameters, strict) = strict_if_possible(schema::parameters(tool)?, tool.strict, dropped);
    Ok(object! {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": parameters,
        // Without this field, Responses would make every parameter required.
        "strict": strict.is_some(),
    })
}
