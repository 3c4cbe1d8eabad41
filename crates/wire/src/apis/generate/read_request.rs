use std::borrow::Cow;
use std::collections::HashMap;

use super::{is_signed, take_objects};
use crate::apis::DroppedFields;
use crate::apis::common::gemini::{set_tool_choice, standard_base64};
use crate::apis::common::schema::rewrite_subschemas;
use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::{Conversation, Effort, Format, Media, Part, Role, Text, Tool, ToolCall, ToolChoice, ToolResult};

const DROPPABLE_IN_CONFIG: &[&str] = &["frequencyPenalty", "mediaResolution", "presencePenalty", "seed", "topK"];

pub fn read(request: Fields, dropped: &mut DroppedFields) -> Result<Conversation> {
    let mut request = request.camel_cased();
    request.skip(&["model"]);
    let mut config = request.take_object("generationConfig")?.camel_cased();
    config.require_default("candidateCount", "1")?;
    config.require_default("responseModalities", r#"["text"]"#)?;
    let mut thinking = config.take_object("thinkingConfig")?.camel_cased();
    let budget = thinking.take_scalar("thinkingBudget")?.and_then(Effort::of_budget);
    let mut conversation = Conversation {
        effort: Effort::named(&thinking.str_or_empty("thinkingLevel")).or(budget),
        format: take_format(&mut config)?,
        stop_sequences: config.take_strings("stopSequences")?,
        temperature: config.take_scalar("temperature")?,
        top_p: config.take_scalar("topP")?,
        max_output: config.take_scalar("maxOutputTokens")?,
        ..Conversation::default()
    };
    config.finish(DROPPABLE_IN_CONFIG, dropped)?;
    for mut group in take_objects(&mut request, "tools")? {
        for declaration in take_objects(&mut group, "functionDeclarations")? {
            conversation.tools.push(read_tool(declaration, dropped)?);
        }
        for (name, _) in group.0.iter().filter(|(_, value)| !value.is_blank()) {
            if name == "computerUse" {
                return unsupported("tool", name);
            }
            dropped.drop_provider_tool(name)?;
        }
    }
    choose_tools(request.take_object("toolConfig")?.camel_cased(), &mut conversation, dropped)?;
    conversation.push(Role::System, take_parts(&mut request.take_object("systemInstruction")?, dropped)?);
    for mut content in take_objects(&mut request, "contents")? {
        let role = match content.take_string("role")?.as_deref() {
            None | Some("" | "user" | "function" | "tool") => Role::User,
            Some("model") => Role::Assistant,
            Some(other) => return unsupported("role", other),
        };
        conversation.push(role, take_parts(&mut content, dropped)?);
        content.finish(&[], dropped)?;
    }
    request.finish(&["labels", "safetySettings", "serviceTier", "store"], dropped)?;
    Ok(conversation)
}

fn take_schema(parent: &mut Fields, openapi_key: &str, json_schema_key: &str) -> Result<Option<Json>> {
    let converted = parent.take(openapi_key).map(|node| from_openapi(node, 0)).transpose()?;
    Ok(parent.take(json_schema_key).map(|node| with_lowercase_types(node, 0)).transpose()?.or(converted))
}

/// Gemini also accepts a JSON Schema whose types are in capitals.
fn with_lowercase_types(node: Node, depth: usize) -> Result<Json> {
    if !["\"OBJECT\"", "\"ARRAY\"", "\"STRING\""].iter().any(|name| node.raw().contains(name)) && depth == 0 {
        return Ok(Json::of(node));
    }
    node.fields()?.0.iter().try_fold(object! {}, |schema, (key, value)| {
        Ok(match key == "type" && value.is_text() {
            true => schema.with(key, value.text()?.to_ascii_lowercase()),
            false => schema.with(key, rewrite_subschemas(key, *value, depth, with_lowercase_types)?),
        })
    })
}

fn take_format(config: &mut Fields) -> Result<Format> {
    match (
        config.take_string("responseMimeType")?.as_deref(),
        take_schema(config, "responseSchema", "responseJsonSchema")?,
    ) {
        (None | Some("text/plain"), None) => Ok(Format::Text),
        (Some("application/json"), None) => Ok(Format::AnyJson),
        (None | Some("application/json"), Some(schema)) => Ok(Format::Schema { schema, strict: true }),
        _ => unsupported("field", "responseMimeType"),
    }
}

fn read_tool(mut fields: Fields, dropped: &mut DroppedFields) -> Result<Tool> {
    let tool = Tool {
        name: fields.take_required("name")?,
        description: fields.take_text("description")?,
        parameters: take_schema(&mut fields, "parameters", "parametersJsonSchema")?,
        strict: false,
        is_deferred: false,
    };
    fields.finish(&["response", "responseJsonSchema"], dropped)?;
    Ok(tool)
}

fn choose_tools(mut config: Fields, conversation: &mut Conversation, dropped: &mut DroppedFields) -> Result<()> {
    let mut calling = config.take_object("functionCallingConfig")?.camel_cased();
    let allowed = calling.take_strings("allowedFunctionNames")?;
    let mode = calling.take_string("mode")?.unwrap_or_default().to_ascii_uppercase();
    let choice = match mode.as_str() {
        "" | "MODE_UNSPECIFIED" | "AUTO" | "VALIDATED" => ToolChoice::Auto,
        "NONE" => ToolChoice::None,
        "ANY" => ToolChoice::Required,
        other => return unsupported("tool choice", other),
    };
    set_tool_choice(conversation, choice, &allowed, mode == "VALIDATED");
    calling.finish(&["streamFunctionCallArguments"], dropped)?;
    config.finish(&[], dropped)
}

fn take_parts(content: &mut Fields, dropped: &mut DroppedFields) -> Result<Vec<Part>> {
    let mut parts = Vec::new();
    for mut part in take_objects(content, "parts")? {
        if is_signed(&part) {
            dropped.drop_signed_reasoning("thoughtSignature")?;
        }
        part.skip(&["thoughtSignature"]);
        let count = parts.len();
        if part.take("thought").is_some_and(Node::is_true) {
            dropped.add("thought");
            continue;
        }
        parts.extend(part.take_text("text")?.map(Part::Text));
        parts.extend(take_media(&mut part)?);
        if let Some(node) = part.take("functionCall") {
            let mut fields = node.fields()?;
            parts.push(Part::Call(take_call(&mut fields)?));
            fields.finish(&[], dropped)?;
        }
        if let Some(node) = part.take("functionResponse") {
            parts.push(Part::Result(read_result(node.fields()?, dropped)?));
        }
        // In a part with nothing else, an unknown field is content and not an option.
        if let Some((name, _)) = part.0.iter().find(|(_, value)| parts.len() == count && !value.is_blank()) {
            return unsupported("content", name);
        }
        part.finish(&["mediaResolution", "partMetadata"], dropped)?;
    }
    Ok(parts)
}

pub fn take_call(fields: &mut Fields) -> Result<ToolCall> {
    let arguments = fields.take("args").map_or(object! {}, Json::of).as_str().to_owned();
    Ok(ToolCall {
        id: fields.take_string("id")?.unwrap_or_default(),
        name: fields.take_required("name")?,
        arguments,
        signature: None,
    })
}

fn take_media(part: &mut Fields) -> Result<Option<Part>> {
    let media = if let Some(node) = part.take("inlineData") {
        let mut blob = node.fields()?.camel_cased();
        let base64 = standard_base64(&blob.take_required("data")?);
        Media::Inline { media_type: blob.take_required("mimeType")?, base64 }
    } else if let Some(node) = part.take("fileData") {
        let mut file = node.fields()?.camel_cased();
        Media::Url { url: file.take_required("fileUri")?, media_type: Some(file.take_required("mimeType")?) }
    } else {
        return Ok(None);
    };
    Ok(Some(Part::Media(media)))
}

fn read_result(mut fields: Fields, dropped: &mut DroppedFields) -> Result<ToolResult> {
    let Some(response) = fields.take("response") else { return refuse("a function response is empty") };
    // By convention, a response with the single key `output`, `result` or `error` wraps the real value.
    let (value, is_error) = match response.fields()?.0.as_slice() {
        [(key, value)] if key == "output" || key == "result" => (*value, false),
        // The AI SDK's form.
        [(first, _), (key, value)] if first == "name" && key == "content" => (*value, false),
        [(key, value)] if key == "error" && !value.is_blank() => (*value, true),
        _ => (response, false),
    };
    let mut content =
        vec![Part::Text(if value.is_text() { Text::of(value)? } else { Json::of(value).as_str().into() })];
    for mut part in take_objects(&mut fields, "parts")? {
        content.extend(take_media(&mut part)?);
        part.finish(&[], dropped)?;
    }
    let (call_id, name) = (fields.take_string("id")?.unwrap_or_default(), fields.take_required("name")?);
    fields.finish(&[], dropped)?;
    Ok(ToolResult { call_id, name, content, is_error })
}

/// Converts a schema from Gemini's subset of OpenAPI to JSON Schema.
fn from_openapi(node: Node, depth: usize) -> Result<Json> {
    let mut fields = node.fields()?.camel_cased();
    let nullable = fields.take_scalar("nullable")? == Some(true);
    let order = fields.take_strings("propertyOrdering")?;
    let mut schema = object! {};
    for (key, value) in fields.0.iter().filter(|(_, value)| value.raw() != "null") {
        schema = match &**key {
            "type" if value.is_text() => match value.text()?.to_ascii_lowercase().as_str() {
                "type_unspecified" => schema,
                kind => schema.with(key, kind),
            },
            "properties" if !order.is_empty() => {
                let mut properties = value.fields()?.0;
                let positions: HashMap<_, _> = order.iter().enumerate().rev().map(|(at, name)| (&**name, at)).collect();
                properties.sort_by_key(|(name, _)| positions.get(&**name).copied().unwrap_or(usize::MAX));
                let add = |all: Json, (name, node): (Cow<str>, Node)| {
                    Ok(all.with(&name, rewrite_subschemas("items", node, depth, from_openapi)?))
                };
                schema.with(key, properties.into_iter().try_fold(object! {}, add)?)
            }
            "ref" => schema.with("$ref", value.text()?.replacen("#/defs/", "#/$defs/", 1)),
            "defs" => schema.with("$defs", rewrite_subschemas("$defs", *value, depth, from_openapi)?),
            "example" => schema.with("examples", [value]),
            // Protobuf writes its 64-bit integers as strings.
            _ if value.is_text() && (key.starts_with("min") || key.starts_with("max")) => {
                schema.with(key, value.text()?.parse::<u64>().or_else(|_| refuse("a schema has a malformed bound"))?)
            }
            _ => schema.with(key, rewrite_subschemas(key, *value, depth, from_openapi)?),
        };
    }
    Ok(if nullable {
        object! {"anyOf": [schema, object! {"type": "null"}]}
    } else {
        schema
    })
}
