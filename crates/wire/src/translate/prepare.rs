//! Fits a conversation to its target. What the target cannot do is asked for in the prompt, or done to the reply.

use std::collections::{HashMap, HashSet};

use crate::Api;
use crate::apis::common::schema::merge_alternatives;
use crate::apis::{DroppedFields, PLACEHOLDER_SIGNATURE, Translation};
use crate::json::{Result, refuse};
use crate::neutral::{Conversation, Format, Part, Role, ToolChoice, Turn};
use crate::rules::Rule;

/// OpenAI's limit. Above it, tools that the model has not loaded are left out.
const MAX_TOOLS: usize = 128;
/// Each piece of an answer is searched for each stop sequence.
const MAX_STOP_SEQUENCES: usize = 256;
const NO_TOOLS_NOTICE: &str =
    "Web search and all other tools are unavailable. If you need one, say so, and never make up its results.";

/// What has to be done to the reply, because the target cannot be asked to do it.
#[derive(Clone, Debug, Default)]
pub(super) struct ReplyEdits {
    /// End the answer before the first of these.
    pub stop_sequences: Vec<String>,
    /// Drop any tool calls beyond this many.
    pub max_calls: Option<usize>,
    /// Remove any prose or code fence around the answer's JSON.
    pub extracts_json: bool,
}

pub(super) fn prepare(
    conversation: &mut Conversation,
    plan: &Translation,
    dropped: &mut DroppedFields,
) -> Result<ReplyEdits> {
    let target = plan.to.protocol();
    let mut edits = ReplyEdits::default();
    place_system_messages(conversation, plan, dropped);
    match conversation.turns.iter().rfind(|turn| turn.role != Role::System) {
        None if conversation.is_prewarm => {}
        None => match conversation.turns.first_mut() {
            // Most vendors need a user message.
            Some(instructions) => instructions.role = Role::User,
            None => return refuse("the conversation is empty"),
        },
        Some(turn) if turn.role == Role::Assistant => return refuse("the target cannot continue a prefilled answer"),
        Some(_) => {}
    }
    select_tools(conversation, dropped);
    wrap_invalid_arguments(conversation, dropped);
    if plan.to != Api::Generate {
        for schema in conversation.tools.iter_mut().filter_map(|tool| tool.parameters.as_mut()) {
            if let Some(merged) = merge_alternatives(schema)? {
                dropped.approximate("tool_schema", "the target takes only one object as a tool's parameters")?;
                *schema = merged;
            }
        }
    }
    if dropped.has_provider_tool && conversation.tools.is_empty() {
        add_instruction(conversation, NO_TOOLS_NOTICE.into());
    }
    relax_tool_choice(conversation, plan, dropped)?;
    if (target.check_stop_sequences)(&conversation.stop_sequences, plan).is_err() {
        if conversation.stop_sequences.len() > MAX_STOP_SEQUENCES {
            return refuse(format!("there are over {MAX_STOP_SEQUENCES} stop sequences"));
        }
        edits.stop_sequences = std::mem::take(&mut conversation.stop_sequences);
        edits.stop_sequences.retain(|sequence| !sequence.is_empty());
    }
    if let Err(why) = (target.check_format)(&conversation.format, plan) {
        dropped.approximate("response_format", why.0)?;
        ask_for_json(conversation, plan);
        edits.extracts_json = true;
    }
    if matches!(plan.to, Api::Generate | Api::Converse) {
        edits.max_calls = std::mem::take(&mut conversation.forbids_parallel_calls).then_some(1);
    }
    if conversation.is_compaction {
        edits.max_calls = Some(0);
    }
    if plan.to == Api::Generate || plan.rules.has(Rule::NeedsThoughtSignatures) {
        add_placeholder_signatures(conversation);
    }
    if let Some(wanted) = conversation.effort {
        conversation.effort = plan.rules.nearest_effort(wanted);
        if conversation.effort != Some(wanted) {
            dropped.add("effort");
        }
    }
    // Writing a cache costs extra at some vendors, so ask for one only if a later call is likely to read it.
    conversation.wants_cache |=
        !conversation.tools.is_empty() || conversation.turns.iter().any(|turn| turn.role == Role::Assistant);
    Ok(edits)
}

fn add_instruction(conversation: &mut Conversation, text: String) {
    match conversation.turns.first_mut() {
        Some(first) if first.role == Role::System => first.parts.push(Part::Text(text.into())),
        _ => conversation.turns.insert(0, Turn { role: Role::System, parts: vec![Part::Text(text.into())] }),
    }
}

/// Turns a system message in mid-conversation into marked user text, unless the target takes it there. Moving it into
/// the system prompt would change the start of the prompt, and lose the target's prompt cache.
fn place_system_messages(conversation: &mut Conversation, plan: &Translation, dropped: &mut DroppedFields) {
    let mut turns = std::mem::take(&mut conversation.turns).into_iter().peekable();
    while let Some(Turn { mut role, mut parts }) = turns.next() {
        let precedes_result = turns.peek().is_some_and(|next| matches!(next.parts.first(), Some(Part::Result(_))));
        if role == Role::System
            && !conversation.turns.is_empty()
            && (precedes_result || !plan.rules.has(Rule::IsOpenAi))
        {
            dropped.add("system_role");
            role = Role::User;
            for part in parts.iter_mut().filter(|part| !part.is_blank()) {
                if let Part::Text(text) = part {
                    *text = text.between("<system>\n", "\n</system>");
                }
            }
        }
        conversation.push(role, parts);
    }
}

/// Keeps one definition of each tool: the latest, in the position of the first.
fn select_tools(conversation: &mut Conversation, dropped: &mut DroppedFields) {
    let mut positions = HashMap::new();
    for tool in std::mem::take(&mut conversation.tools) {
        let position = *positions.entry(tool.name.clone()).or_insert(conversation.tools.len());
        conversation.tools.splice(position..conversation.tools.len().min(position + 1), [tool]);
    }
    if conversation.tools.len() > MAX_TOOLS {
        let called = conversation.parts().filter_map(Part::call).map(|call| call.name.clone());
        let needed: HashSet<_> = called.chain(conversation.loaded_tools.iter().cloned()).collect();
        let count = conversation.tools.len();
        conversation.tools.retain(|tool| !tool.is_deferred || needed.contains(&tool.name));
        if conversation.tools.len() < count {
            dropped.add("deferred_tools");
        }
    }
}

/// A model may once have written arguments that are not a JSON object, and most targets reject such a history.
fn wrap_invalid_arguments(conversation: &mut Conversation, dropped: &mut DroppedFields) {
    for part in conversation.turns.iter_mut().flat_map(|turn| &mut turn.parts) {
        if let Part::Call(call) = part
            && call.input_node().is_none()
        {
            dropped.add("invalid_arguments");
            call.arguments = object! {"invalid_arguments": call.arguments}.as_str().to_owned();
        }
    }
}

fn relax_tool_choice(conversation: &mut Conversation, plan: &Translation, dropped: &mut DroppedFields) -> Result<()> {
    let instruction = match &conversation.tool_choice {
        ToolChoice::Named(name) if !conversation.tools.iter().any(|tool| tool.name == *name) => {
            return refuse("the tool that must be called is not available at the target");
        }
        ToolChoice::Named(name) => format!("You must answer by calling the tool `{name}`."),
        ToolChoice::Required if !conversation.tools.is_empty() => "You must answer by calling a tool.".into(),
        _ => return Ok(()),
    };
    if plan.rules.has(Rule::RejectsForcedToolChoice) {
        dropped.approximate("tool_choice", "the target does not take a forced tool choice")?;
        if let ToolChoice::Named(name) = std::mem::take(&mut conversation.tool_choice) {
            conversation.tools.retain(|tool| tool.name == name);
        }
        add_instruction(conversation, instruction);
    }
    Ok(())
}

fn ask_for_json(conversation: &mut Conversation, plan: &Translation) {
    let mut instruction = "Reply with only JSON, and no other text or code fence.".to_owned();
    if let Format::Schema { schema, .. } = std::mem::take(&mut conversation.format) {
        instruction += &format!(" It must match this JSON Schema:\n{}", schema.as_str());
        let has_json_mode = (plan.to.protocol().check_format)(&Format::AnyJson, plan).is_ok();
        if has_json_mode && plan.rules.has(Rule::RejectsJsonSchema) && schema.as_str().contains("\"properties\"") {
            conversation.format = Format::AnyJson;
        }
    }
    add_instruction(conversation, instruction);
}

/// Gemini requires a signature on the first tool call of each turn, and publishes a placeholder for others' calls.
fn add_placeholder_signatures(conversation: &mut Conversation) {
    for turn in &mut conversation.turns {
        if let Some(Part::Call(call)) = turn.parts.iter_mut().find(|part| part.call().is_some()) {
            call.signature.get_or_insert_with(|| PLACEHOLDER_SIGNATURE.into());
        }
    }
}
