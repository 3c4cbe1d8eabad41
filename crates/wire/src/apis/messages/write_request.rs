use crate::apis::common::schema::{self, forbid_extra_properties, reject_keywords};
use crate::apis::common::target::{self, COMMON_MEDIA_TYPES, check_media};
use crate::apis::{DroppedFields, Translation};
use crate::json::{Json, Node, Result, non_empty, refuse, unsupported};
use crate::neutral::{Conversation, Effort, Format, Media, Part, Role, Text, Tool, ToolChoice};
use crate::rules::Rule;

pub fn check_stop_sequences(sequences: &[String], _: &Translation) -> Result<()> {
    let has_blank = sequences.iter().any(|sequence| sequence.trim().is_empty());
    if has_blank { refuse("the target cannot stop at white space") } else { Ok(()) }
}

pub fn check_format(format: &Format, _: &Translation) -> Result<()> {
    match format {
        Format::Text => Ok(()),
        Format::AnyJson => refuse("the target has no JSON mode without a schema"),
        Format::Schema { schema, .. } => to_strict_schema(schema).map(drop),
    }
}

/// Asks Anthropic to cache the prompt up to the last of `blocks`.
fn mark_cache(blocks: &mut Vec<Json>) {
    let marked = blocks.pop().map(|block| block.with("cache_control", object! {"type": "ephemeral"}));
    blocks.extend(marked);
}

fn system(conversation: &Conversation, dropped: &mut DroppedFields) -> Result<Option<Json>> {
    let parts = target::system_parts(conversation, dropped);
    if let Some(texts) = parts.iter().map(|part| part.text()).collect::<Option<Vec<_>>>()
        && (texts.is_empty() || !conversation.wants_cache)
    {
        return Ok(non_empty(&texts).map(|texts| Json::of(Text::join(texts.iter().copied(), "\n\n"))));
    }
    let mut system = blocks(parts)?;
    if conversation.wants_cache {
        mark_cache(&mut system);
    }
    Ok(Some(Json::of(system)))
}

fn messages(conversation: &Conversation) -> Result<Vec<Json>> {
    // The last user turn writes the cache. The one before is where the previous call wrote it, which Anthropic would
    // not find by itself if the two are over 20 blocks apart.
    let mut marks_left = if conversation.wants_cache { 2 } else { 0 };
    let mut messages = Vec::new();
    for turn in conversation.turns.iter().rev().filter(|turn| turn.role != Role::System) {
        let (mut content, is_user) = (blocks(&turn.parts)?, turn.role == Role::User);
        if is_user && marks_left > 0 {
            marks_left -= 1;
            mark_cache(&mut content);
        }
        if !content.is_empty() {
            messages.push(object! {"role": if is_user { "user" } else { "assistant" }, "content": content});
        } else if is_user {
            return refuse("the target does not take a blank message");
        }
    }
    messages.reverse();
    Ok(messages)
}

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let system = system(conversation, dropped)?;
    let mut tools = conversation.tools.iter().map(|tool| self::tool(tool, dropped)).collect::<Result<Vec<_>>>()?;
    if conversation.wants_cache {
        mark_cache(&mut tools);
    }
    let no_parallel = object! {"disable_parallel_tool_use": conversation.forbids_parallel_calls.then_some(true)};
    let tool_choice = target::tool_choice_to_send(conversation)?.and_then(|choice| match choice {
        ToolChoice::Auto => conversation.forbids_parallel_calls.then(|| object! {"type": "auto"}.and(&no_parallel)),
        ToolChoice::None => Some(object! {"type": "none"}),
        ToolChoice::Required => Some(object! {"type": "any"}.and(&no_parallel)),
        ToolChoice::Named(name) => Some(object! {"type": "tool", "name": name}.and(&no_parallel)),
    });
    let format = match &conversation.format {
        Format::Schema { schema, .. } => Some(object! {"type": "json_schema", "schema": to_strict_schema(schema)?}),
        _ => None,
    };
    let output = object! {"effort": conversation.effort.map(Effort::name), "format": format};
    let (temperature, top_p) = sampling(conversation, plan, dropped);
    let default_cap = plan.default_max_tokens.min(plan.max_output.unwrap_or(u64::MAX));
    Ok(object! {
        "model": plan.model,
        "max_tokens": conversation.max_output.unwrap_or(default_cap),
        "system": system,
        "messages": messages(conversation)?,
        "tools": non_empty(&tools),
        "tool_choice": tool_choice,
        "output_config": Some(output).filter(|output| *output != object! {}),
        "thinking": thinks(conversation, plan).then(|| object! {"type": "adaptive"}),
        "stop_sequences": non_empty(&conversation.stop_sequences),
        "temperature": temperature,
        "top_p": top_p,
        "stream": plan.streamed.then_some(true),
    })
}

/// Whether to turn thinking on. It rules out a forced tool choice and sampling settings.
pub fn thinks(conversation: &Conversation, plan: &Translation) -> bool {
    conversation.effort.is_some()
        && plan.rules.has(Rule::ThinksAdaptively)
        && matches!(conversation.tool_choice, ToolChoice::Auto | ToolChoice::None)
}

/// The temperature and `top_p` to send. The maximum temperature is 1, and the two are rejected together.
pub fn sampling(
    conversation: &Conversation,
    plan: &Translation,
    dropped: &mut DroppedFields,
) -> (Option<f64>, Option<f64>) {
    let is_accepted = !thinks(conversation, plan) && !plan.rules.has(Rule::RejectsSampling);
    let (temperature, top_p) = target::sampling(conversation, is_accepted, dropped);
    if temperature.is_some_and(|temperature| temperature > 1.0) {
        dropped.add("temperature");
    }
    if temperature.and(top_p).is_some() {
        dropped.add("top_p");
    }
    (temperature.map(|temperature| temperature.min(1.0)), top_p.filter(|_| temperature.is_none()))
}

/// Blank text is left out, because Anthropic rejects it.
fn blocks<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<Vec<Json>> {
    let mut blocks = Vec::new();
    for part in parts.into_iter().filter(|part| !part.is_blank()) {
        add_block(part, &mut blocks)?;
    }
    Ok(blocks)
}

fn add_block(part: &Part, list: &mut Vec<Json>) -> Result<()> {
    let block = match part {
        Part::Reasoning(reasoning) => {
            list.extend(reasoning.list_at("thinking_blocks"));
            return Ok(());
        }
        Part::Text(text) => object! {"type": "text", "text": text},
        Part::Media(media) => {
            check_media(media, COMMON_MEDIA_TYPES)?;
            let source = match media {
                Media::Inline { media_type, base64 } => {
                    object! {"type": "base64", "media_type": media_type, "data": base64}
                }
                Media::Url { url, .. } => object! {"type": "url", "url": url},
            };
            object! {"type": if media.is_pdf() { "document" } else { "image" }, "source": source}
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
    };
    list.push(block);
    Ok(())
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
pub fn to_strict_schema(schema: &Json) -> Result<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"])?;
        reject_keywords(&fields, &["minLength", "maxLength", "maxItems", "uniqueItems", "oneOf", "not"])?;
        if fields.integer(&["minItems"]) > 1 {
            return unsupported("schema keyword", "minItems");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(schema.node(), 0)
}
