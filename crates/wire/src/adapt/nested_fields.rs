//! Removes a field that a target rejects by its path, as in `tools.3.custom.strict: Extra inputs are not permitted`.

use crate::json::{Json, Node, Result};

/// The path in a lower-case error, if it leads below the request's own fields. List indexes are left out, so that the
/// path covers every item.
pub(super) fn rejected_path(error: &str) -> Option<Vec<String>> {
    let before = error.split_once(": extra inputs are not permitted")?.0;
    let path = before.rsplit(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '.').next()?;
    let names: Vec<_> = path.split('.').filter(|name| name.parse::<u32>().is_err()).map(str::to_owned).collect();
    (2..=MAX_PATH_LENGTH).contains(&names.len()).then_some(names)
}

const MAX_PATH_LENGTH: usize = 8;

pub(super) fn without_path(node: Node, path: &[String]) -> Result<Json> {
    if node.is_list() {
        let edit = |item: Node| if item.is_object() { without_path(item, path) } else { Ok(Json::verbatim(item)) };
        return Ok(Json::of(node.list()?.into_iter().map(edit).collect::<Result<Vec<_>>>()?));
    }
    let Some(fields) = node.is_object().then(|| node.fields()).transpose()? else { return Ok(Json::verbatim(node)) };
    // A path also names the type of each block on the way, such as `text`. A tool with no type is `custom`.
    let kind = Some(fields.str_or_empty("type")).filter(|kind| !kind.is_empty()).unwrap_or_else(|| "custom".into());
    let path = match path {
        [first, rest @ ..] if *first == kind && !rest.is_empty() => rest,
        _ => path,
    };
    fields.0.into_iter().try_fold(object! {}, |object, (name, value)| {
        Ok(match path {
            [last] if *last == name => object,
            [first, rest @ ..] if *first == name => object.with(&name, without_path(value, rest)?),
            _ => object.with(&name, Json::verbatim(value)),
        })
    })
}
