//! Helpers for adapting JSON Schemas to what an API accepts, keeping the order of their keys.

use std::collections::HashSet;

use crate::json::{Fields, Json, Node, Result, refuse, unsupported};
use crate::neutral::Tool;

const MAX_DEPTH: usize = 64;

type Rewrite = fn(Node, usize) -> Result<Json>;

/// Applies `rewrite` to the schemas that a keyword holds, and copies any other value.
pub(crate) fn rewrite_subschemas(keyword: &str, value: Node, depth: usize, rewrite: Rewrite) -> Result<Json> {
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

fn describes_object(schema: &Fields) -> bool {
    schema.has("properties") || schema.get("type").is_some_and(|kind| kind.raw().contains("\"object\""))
}

/// A tool's parameters, with `type` added if it is missing, because providers require it.
pub(crate) fn parameters(tool: &Tool) -> Result<Json> {
    let Some(schema) = &tool.parameters else { return Ok(object! {"type": "object", "properties": object! {}}) };
    Ok(if schema.node().fields()?.has("type") { schema.clone() } else { schema.clone().with("type", "object") })
}

pub(crate) fn is_for_object(schema: &Json) -> Result<bool> {
    Ok(describes_object(&schema.node().fields()?))
}

/// Copies a schema, setting `additionalProperties: false` on its objects, as providers' strict modes require.
pub(crate) fn forbid_extra_properties(fields: &Fields, depth: usize, rewrite: Rewrite) -> Result<Json> {
    let mut schema = object! {};
    for (key, value) in &fields.0 {
        schema = schema.with(key, rewrite_subschemas(key, *value, depth, rewrite)?);
    }
    match fields.get("additionalProperties") {
        Some(additional) if additional.raw() == "false" => Ok(schema),
        None if !describes_object(fields) => Ok(schema),
        None if fields.has("properties") => Ok(schema.with("additionalProperties", false)),
        _ => refuse("the target cannot enforce a schema with free-form objects"),
    }
}

pub(crate) fn reject_keywords(fields: &Fields, keywords: &[&str]) -> Result<()> {
    keywords.iter().find(|key| fields.has(key)).map_or(Ok(()), |key| unsupported("schema keyword", key))
}

/// Rewrites a schema that has `anyOf`, `oneOf` or `allOf` at its top, which OpenAI and Anthropic reject for a tool. The
/// result has the properties of every alternative, and describes the rule in words. `None` if the schema needs no change.
pub(crate) fn merge_alternatives(schema: &Json) -> Result<Option<Json>> {
    const KEYWORDS: [&str; 3] = ["anyOf", "oneOf", "allOf"];
    let mut fields = schema.node().fields()?;
    let rule = KEYWORDS.iter().fold(object! {}, |rule, keyword| rule.with(keyword, fields.get(keyword)));
    if rule == (object! {}) {
        return Ok(None);
    }
    let (mut properties, mut names) = (object! {}, HashSet::new());
    for mut part in std::iter::once(fields.clone()).chain(KEYWORDS.iter().flat_map(|keyword| fields.objects(keyword))) {
        for (name, property) in part.take_object("properties")?.0 {
            properties = properties.with(&name, names.insert(name.clone()).then_some(property));
        }
    }
    let description = format!("{} It must also match {}", fields.str_or_empty("description"), rule.as_str());
    fields.skip(&[&KEYWORDS[..], &["type", "properties", "description"]].concat());
    let merged = object! {"type": "object", "description": description.trim_start(), "properties": properties};
    Ok(Some(fields.0.iter().fold(merged, |merged, (keyword, value)| merged.with(keyword, value))))
}
