//! Adapts JSON Schemas to what each dialect accepts, keeping the order of their keys.

use super::emit::Json;
use super::neutral::Tool;
use super::node::{Fields, Node};
use super::{Result, refuse, unsupported};

const MAX_DEPTH: usize = 64;

type Rewrite = fn(Node, usize) -> Result<Json>;

/// Applies `rewrite` to the schemas that a keyword holds, and copies any other value.
fn rewrite_subschemas(keyword: &str, value: Node, depth: usize, rewrite: Rewrite) -> Result<Json> {
    if depth > MAX_DEPTH {
        return refuse("a schema is nested too deeply");
    }
    let inner = |node: Node| if node.is_object() { rewrite(node, depth + 1) } else { Ok(Json::of(node)) };
    match keyword {
        "properties" | "$defs" | "definitions" if value.is_object() => {
            value.fields()?.0.iter().try_fold(object! {}, |all, (name, node)| Ok(all.with(name, inner(*node)?)))
        }
        "anyOf" | "allOf" | "oneOf" | "prefixItems" if value.is_list() => {
            Ok(Json::of(value.list()?.into_iter().map(inner).collect::<Result<Vec<_>>>()?))
        }
        "items" | "additionalProperties" => inner(value),
        _ => Ok(Json::of(value)),
    }
}

fn root(schema: &Json) -> Result<Node<'_>> {
    Node::parse(schema.as_str().as_bytes())
}

fn describes_object(schema: &Fields) -> bool {
    schema.has("properties") || schema.get("type").is_some_and(|kind| kind.raw().contains("\"object\""))
}

/// Turns Gemini's OpenAPI form into JSON Schema.
pub(super) fn from_openapi(node: Node, depth: usize) -> Result<Json> {
    let mut fields = node.fields()?.camel_cased();
    let nullable = fields.take_scalar("nullable")? == Some(true);
    let order = fields.take_strings("propertyOrdering")?;
    let mut schema = object! {};
    for (key, value) in fields.0.iter().filter(|(_, value)| value.raw() != "null") {
        schema = match key.as_str() {
            "type" if value.is_text() => match value.text()?.to_ascii_lowercase().as_str() {
                "type_unspecified" => schema,
                kind => schema.with(key, kind),
            },
            "properties" if !order.is_empty() => {
                let mut properties = value.fields()?.0;
                properties.sort_by_key(|(name, _)| order.iter().position(|next| next == name).unwrap_or(usize::MAX));
                let add = |all: Json, (name, node): (String, Node)| {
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

/// A tool's parameters, with `type` added if it is missing, because providers require it.
pub(super) fn parameters(tool: &Tool) -> Result<Json> {
    let Some(schema) = &tool.parameters else { return Ok(object! {"type": "object", "properties": object! {}}) };
    Ok(if root(schema)?.fields()?.has("type") { schema.clone() } else { schema.clone().with("type", "object") })
}

pub(super) fn is_for_object(schema: &Json) -> Result<bool> {
    Ok(describes_object(&root(schema)?.fields()?))
}

/// Copies a schema, setting `additionalProperties: false` on its objects, as constrained decoding requires.
fn forbid_extra_properties(fields: &Fields, depth: usize, rewrite: Rewrite) -> Result<Json> {
    let mut schema = object! {};
    for (key, value) in &fields.0 {
        schema = schema.with(key, rewrite_subschemas(key, *value, depth, rewrite)?);
    }
    match fields.get("additionalProperties") {
        Some(others) if others.raw() == "false" => Ok(schema),
        None if !describes_object(fields) => Ok(schema),
        None if fields.has("properties") => Ok(schema.with("additionalProperties", false)),
        _ => refuse("the target cannot enforce a schema with free-form objects"),
    }
}

fn reject_keywords(fields: &Fields, keywords: &[&str]) -> Result<()> {
    keywords.iter().find(|key| fields.has(key)).map_or(Ok(()), |key| unsupported("schema keyword", key))
}

/// Rewrites a schema for Anthropic's strict mode. Fails if Anthropic cannot enforce it.
pub(super) fn strict_for_anthropic(schema: &Json) -> Result<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"])?;
        reject_keywords(&fields, &["minLength", "maxLength", "maxItems", "uniqueItems", "oneOf", "not"])?;
        if fields.integer(&["minItems"]) > 1 {
            return unsupported("schema keyword", "minItems");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(root(schema)?, 0)
}

/// Rewrites a schema for OpenAI's strict mode. `None` if OpenAI cannot enforce it.
pub(super) fn strict_for_openai(schema: &Json) -> Option<Json> {
    fn rewrite(node: Node, depth: usize) -> Result<Json> {
        let fields = node.fields()?;
        reject_keywords(&fields, &["allOf", "oneOf", "not", "if", "uniqueItems", "patternProperties"])?;
        let required = fields.clone().take_strings("required")?;
        if !fields.clone().object("properties")?.0.iter().all(|(name, _)| required.contains(name)) {
            return refuse("a property is optional");
        }
        forbid_extra_properties(&fields, depth, rewrite)
    }
    rewrite(root(schema).ok()?, 0).ok()
}
