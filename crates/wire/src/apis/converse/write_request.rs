use super::write_messages::{MessageWriter, cache_point};
use crate::apis::common::{schema, target};
use crate::apis::{DroppedFields, Translation, messages};
use crate::json::{Json, Result, non_empty, refuse};
use crate::neutral::{Conversation, Effort, Format, Part, Tool, ToolChoice};
use crate::rules::Rule;

pub fn check_stop_sequences(sequences: &[String], plan: &Translation) -> Result<()> {
    if !sequences.is_empty() && plan.rules.has(Rule::RejectsStopSequences) {
        return refuse("the target does not take stop sequences");
    }
    messages::check_stop_sequences(sequences, plan)
}

/// Bedrock enforces the same part of JSON Schema as Anthropic.
pub fn check_format(format: &Format, plan: &Translation) -> Result<()> {
    if *format != Format::Text && plan.rules.has(Rule::RejectsJsonSchema) {
        return refuse("the target cannot enforce the format of its answer");
    }
    messages::check_format(format, plan)
}

fn unless_empty(object: Json) -> Option<Json> {
    Some(object).filter(|object| *object != object! {})
}

pub fn write(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    if conversation.forbids_parallel_calls && !conversation.tools.is_empty() {
        dropped.approximate("parallel_tool_calls", "the target cannot be limited to one tool call")?;
    }
    let tool_config = tool_config(conversation, plan, dropped)?;
    // Converse rejects tool blocks in a request that offers no tools.
    let tools_as_text = tool_config.is_none() && conversation.parts().any(|part| part.call().is_some());
    if tools_as_text {
        dropped.add("tool_history");
    }
    let marks_cache = conversation.wants_cache && plan.rules.has(Rule::NeedsCacheControl);
    let mut system = Vec::new();
    for part in target::system_parts(conversation, dropped) {
        system.push(if let Part::Native(block) = part {
            block.clone()
        } else {
            object! {"text": part.text()}
        });
    }
    system.extend((marks_cache && !system.is_empty()).then(cache_point));
    let format = match &conversation.format {
        Format::Schema { schema, .. } => {
            let definition = object! {"name": "answer", "schema": messages::to_strict_schema(schema)?.as_str()};
            Some(object! {"type": "json_schema", "structure": object! {"jsonSchema": definition}})
        }
        _ => None,
    };
    let (effort, is_adaptive) = (conversation.effort.map(Effort::name), plan.rules.has(Rule::ThinksAdaptively));
    let thinks = messages::thinks(conversation, plan);
    let native = object! {
        "thinking": thinks.then(|| object! {"type": "adaptive"}),
        "reasoning_effort": effort.filter(|_| !is_adaptive),
    };
    let (temperature, top_p) = messages::sampling(conversation, plan, dropped);
    let inference = object! {
        "maxTokens": conversation.max_output,
        "temperature": temperature,
        "topP": top_p,
        "stopSequences": non_empty(&conversation.stop_sequences),
    };
    Ok(object! {
        "model": plan.model,
        "system": non_empty(&system),
        "messages": MessageWriter::new(plan.rules, tools_as_text).write(conversation, marks_cache)?,
        "toolConfig": tool_config,
        "inferenceConfig": unless_empty(inference),
        "outputConfig": unless_empty(object! {"textFormat": format, "effort": effort.filter(|_| is_adaptive)}),
        "additionalModelRequestFields": unless_empty(native),
        "stream": plan.streamed.then_some(true),
    })
}

fn tool_config(conversation: &Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<Option<Json>> {
    let choice = match target::tool_choice_to_send(conversation)? {
        // Converse has no choice that forbids tool calls, so no tools are offered.
        None | Some(ToolChoice::None) => return Ok(None),
        Some(ToolChoice::Auto) => None,
        Some(ToolChoice::Required) => Some(object! {"any": object! {}}),
        Some(ToolChoice::Named(name)) => Some(object! {"tool": object! {"name": name}}),
    };
    let tools = conversation.tools.iter().map(|tool| tool_spec(tool, plan, dropped)).collect::<Result<Vec<_>>>()?;
    Ok(Some(object! {"tools": tools, "toolChoice": choice}))
}

fn tool_spec(tool: &Tool, plan: &Translation, dropped: &mut DroppedFields) -> Result<Json> {
    let parameters = schema::parameters(tool)?;
    let can_be_strict = tool.strict && !plan.rules.has(Rule::RejectsJsonSchema);
    let strict_schema = can_be_strict.then(|| messages::to_strict_schema(&parameters).ok()).flatten();
    if tool.strict && strict_schema.is_none() {
        dropped.add("strict");
    }
    let spec = object! {
        "name": tool.name,
        "description": tool.description.as_ref().filter(|text| !text.is_empty()),
        "inputSchema": object! {"json": strict_schema.as_ref().unwrap_or(&parameters)},
        "strict": strict_schema.is_some().then_some(true),
    };
    Ok(object! {"toolSpec": spec})
}
