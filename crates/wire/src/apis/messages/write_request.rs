use crate::apis::common::schema::{self, forbid_extra_properties, parse_schema, reject_keywords};
use crate::apis::common::target::{self, COMMON_IMAGES, check_image};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Node, Result, non_empty, refuse, unsupported};
use crate::neutral::{Conversation, Format, Image, Part, Role, Tool, ToolChoice};

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    if conversation.stop_sequences.iter().any(|sequence| sequence.trim().is_empty()) {
        return refuse("the target cannot stop at white space");
    }
    let system = target::system_parts(conversation, dropped);
    let system = match system.iter().map(|part| part.text()).collect::<Option<Vec<_>>>() {
        Some(texts) => non_empty(&texts).map(|texts| Json::of(texts.join("\n\n"))),
        None => Some(Json::of(system.into_iter().map(block).collect::<Result<Vec<_>>>()?)),
    };
    let mut messages = Vec::new();
    for turn in conversation.turns.iter().filter(|turn| turn.role != Role::System) {
        let content = blocks(&turn.parts)?;
        if !content.is_empty() {
            messages
                .push(object! {"role": if turn.role == Role::User { "user" } else { "assistant" }, "content": content});
        } else if turn.role == Role::User {
            return refuse("the target does not take a blank message");
        }
    }
    let tools = conversation.tools.iter().map(|tool| self::tool(tool, dropped)).collect::<Result<Vec<_>>>()?;
    let no_parallel = object! {"disable_parallel_tool_use": conversation.forbids_parallel_calls.then_some(true)};
    let tool_choice = target::tool_choice_to_send(conversation)?.and_then(|choice| match choice {
        ToolChoice::Auto => conversation.forbids_parallel_calls.then(|| object! {"type": "auto"}.and(&no_parallel)),
        ToolChoice::None => Some(object! {"type": "none"}),
        ToolChoice::Required => Some(object! {"type": "any"}.and(&no_parallel)),
        ToolChoice::Named(name) => Some(object! {"type": "tool", "name": name}.and(&no_parallel)),
    });
    let format = match &conversation.format {
        Format::Text => None,
        Format::AnyJson => return refuse("the target has no JSON mode without a schema"),
        Format::Schema { schema, .. } => Some(object! {"type": "json_schema", "schema": to_strict_schema(schema)?}),
    };
    let (temperature, top_p) = target::sampling(conversation, accepts_sampling(plan.model), dropped);
    // Anthropic's maximum temperature is 1, and it rejects `temperature` and `top_p` together.
    if temperature.is_some_and(|temperature| temperature > 1.0) {
        dropped.add("temperature");
    }
    if temperature.and(top_p).is_some() {
        dropped.add("top_p");
    }
    let default_cap = plan.default_max_tokens.min(plan.max_output.unwrap_or(u64::MAX));
    Ok(object! {
        "model": plan.model,
        "max_tokens": conversation.max_output.unwrap_or(default_cap),
        "system": system,
        "messages": messages,
        "tools": non_empty(&tools),
        "tool_choice": tool_choice,
        "output_config": format.map(|format| object! {"format": format}),
        "stop_sequences": non_empty(&conversation.stop_sequences),
        "temperature": temperature.map(|temperature| temperature.min(1.0)),
        "top_p": top_p.filter(|_| temperature.is_none()),
        "stream": plan.streamed.then_some(true),
    })
}

/// Blank text is left out, because Anthropic rejects it.
fn blocks(parts: &[Part]) -> Result<Vec<Json>> {
    parts.iter().filter(|part| !part.is_blank()).map(block).collect()
}

fn block(part: &Part) -> Result<Json> {
    Ok(match part {
        Part::Text(text) => object! {"type": "text", "text": text},
        Part::Image(image) => {
            check_image(image, COMMON_IMAGES)?;
            let source = match image {
                Image::Inline { media_type, base64 } => {
                    object! {"type": "base64", "media_type": media_type, "data": base64}
                }
                Image::Url { url, .. } => object! {"type": "url", "url": url},
            };
            object! {"type": "image", "source": source}
        }
        Part::Native(block) => block.clone(),
        Part::Call(call) => super::tool_use(call, target::tool_input(call)?),
        Part::Result(result) => {
            let content = blocks(&result.content)?;
            object! {
                "type": "tool_result",
                "tool_use_id": result.call_id,
                "content": non_empty(&content),
                "is_error": result.is_error.then_some(true),
            }
        }
    })
}

fn tool(tool: &Tool, dropped: &mut DroppedFields) -> Result<Json> {
    let parameters = schema::parameters(tool)?;
    let strict_schema = tool.strict.then(|| to_strict_schema(&parameters).ok()).flatten();
    if tool.strict && strict_schema.is_none() {
        dropped.add("strict");
    }
    Ok(object! {
        "name": tool.name,
        "description": tool.description,
        "input_schema": strict_schema.as_ref().unwrap_or(&parameters),
        "strict": strict_schema.is_some().then_some(true),
    })
}

/// Rewrites a schema for Anthropic's strict mode. Fails if Anthropic cannot enforce it.
fn to_strict_schema(schema: &Json) -> Result<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"])?;
        reject_keywords(&fields, &["minLength", "maxLength", "maxItems", "uniqueItems", "oneOf", "not"])?;
        if fields.integer(&["minItems"]) > 1 {
            return unsupported("schema keyword", "minItems");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(parse_schema(schema)?, 0)
}

/// Anthropic removed sampling settings after Claude 4.6. Other vendors' models behind Anthropic's API still take them.
fn accepts_sampling(model: &str) -> bool {
    let older = ["claude-3", "-4-0", "-4-1", "-4-2025", "-4-5", "-4-6"];
    !model.contains("claude") || older.iter().any(|version| model.contains(version))
}
