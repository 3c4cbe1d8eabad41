//! Reads LiteLLM's configuration from a file, from the files that it includes, or from a file that wraps it.

use std::collections::{HashSet, VecDeque};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};

use super::notes::{Heading, Notes};
use super::variables::redact;
use super::yaml::{self, Map, Value};
use crate::text::{sanitize, truncate};

/// For a file together with those that it includes.
const MAX_BYTES: u64 = 4 << 20;
/// Each configuration that is held as text gets the parser's whole budget, so only this many are parsed.
const MAX_EMBEDDED_TEXTS: u32 = 4;
/// How much of a place in a file is shown.
const MAX_PATH_CHARS: usize = 200;
const SECTIONS: [&str; 4] = ["model_list", "litellm_settings", "router_settings", "general_settings"];

pub fn read(path: &Path, notes: &Notes) -> anyhow::Result<Map> {
    let mut bytes_left = MAX_BYTES;
    let mut config = unwrap(read_documents(path, &mut bytes_left)?, notes).with_context(|| shown(path))?;
    let mut pending = includes(&mut config, path, path)?;
    let mut loaded: HashSet<_> = path.canonicalize().into_iter().collect();
    while let Some(next) = pending.pop_front() {
        if next.canonicalize().is_ok_and(|real| !loaded.insert(real)) {
            continue;
        }
        for document in read_documents(&next, &mut bytes_left).context("`include`")? {
            let Value::Map(mut included) = document else { bail!("{} is not a mapping of settings", shown(&next)) };
            pending.extend(includes(&mut included, &next, path)?);
            merge(&mut config, included);
        }
    }
    Ok(config)
}

fn shown(path: &Path) -> String {
    sanitize(&path.to_string_lossy())
}

fn read_documents(path: &Path, bytes_left: &mut u64) -> anyhow::Result<Vec<Value>> {
    let mut bytes = Vec::new();
    let length = File::open(path).and_then(|file| file.take(*bytes_left + 1).read_to_end(&mut bytes));
    let length = length.with_context(|| format!("cannot read {}", shown(path)))?;
    let too_large = || format!("{}: the configuration is over {} MB", shown(path), MAX_BYTES >> 20);
    *bytes_left = bytes_left.checked_sub(length as u64).with_context(too_large)?;
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{} is not UTF-8; save it as UTF-8", shown(path)))?;
    parse(text).with_context(|| shown(path))
}

fn parse(text: &str) -> anyhow::Result<Vec<Value>> {
    let is_directive = |line: &str| line.trim_start().starts_with("{{") || line.trim_start().starts_with("{%");
    yaml::parse(text).map_err(|error| match text.lines().any(is_directive) || text.contains(": {{") {
        true => anyhow!("{error}; this looks like a template, so import its output, such as that of `helm template`"),
        false => error,
    })
}

/// Finds the configuration among `documents`, at the top or at any depth.
fn unwrap(mut documents: Vec<Value>, notes: &Notes) -> anyhow::Result<Map> {
    let is_config = |map: &Map| SECTIONS.iter().chain(&["include"]).any(|key| map.entries.contains_key(*key));
    if let [Value::Map(map)] = &mut documents[..]
        && is_config(map)
    {
        return Ok(std::mem::take(map));
    }
    let (mut found, mut texts_left) = (Vec::new(), MAX_EMBEDDED_TEXTS);
    for document in documents {
        search(document, "", &mut texts_left, &mut found)?;
    }
    let places = redact(&found.iter().map(|(place, _)| place.as_str()).collect::<Vec<_>>().join("`, `"));
    ensure!(found.len() < 2, "this holds several LiteLLM configurations (`{places}`); put one in a file of its own");
    let (_, config) = found.pop().context("this is not a LiteLLM configuration: it has no `model_list`")?;
    let place = if places.is_empty() { "one document".into() } else { format!("`{places}`") };
    notes.add(Heading::LeftOut, "", format!("The rest of the file: only the configuration in {place} was read."));
    Ok(config)
}

/// Collects each mapping that has a `model_list`, with its path. A ConfigMap holds it as text, and Helm as a mapping.
fn search(value: Value, path: &str, texts_left: &mut u32, found: &mut Vec<(String, Map)>) -> anyhow::Result<()> {
    let children: Vec<(String, Value)> = match value {
        Value::Map(map) if map.entries.contains_key("model_list") => {
            found.push((path.into(), map));
            return Ok(());
        }
        Value::Scalar(text)
            if *texts_left > 0 && text.lines().any(|line| line.trim_start().starts_with("model_list:")) =>
        {
            *texts_left -= 1;
            let documents = parse(&text).with_context(|| format!("in the text of `{}`", redact(path)))?;
            return documents.into_iter().try_for_each(|document| search(document, path, &mut 0, found));
        }
        Value::Map(map) => map.entries.into_iter().collect(),
        Value::List(items) => (0..).map(|index| index.to_string()).zip(items).collect(),
        _ => Vec::new(),
    };
    let path_of = |key: String| if path.is_empty() { key } else { format!("{}.{key}", truncate(path, MAX_PATH_CHARS)) };
    children.into_iter().try_for_each(|(key, child)| search(child, &path_of(key), texts_left, found))
}

/// Removes `include` from `config`, and returns its files. Each is beside `declared_in`, or else beside `root`.
fn includes(config: &mut Map, declared_in: &Path, root: &Path) -> anyhow::Result<VecDeque<PathBuf>> {
    let malformed = || format!("{}: `include` must be a list of files", shown(declared_in));
    let entries = match config.entries.shift_remove("include").unwrap_or_default() {
        Value::List(entries) => entries,
        Value::Null => Vec::new(),
        _ => bail!(malformed()),
    };
    let locate = |entry: &Value| {
        let name = entry.as_str().with_context(malformed)?;
        let [near, far] = [declared_in, root].map(|file| file.parent().unwrap_or(file).join(name));
        Ok(if !near.exists() && far.exists() { far } else { near })
    };
    entries.iter().map(locate).collect()
}

/// As in LiteLLM, an included list is appended, and any other value replaces the earlier one whole.
fn merge(config: &mut Map, included: Map) {
    config.repeated.extend(included.repeated);
    for (key, value) in included.entries {
        match (config.entries.entry(key.clone()).or_default(), value) {
            (Value::List(earlier), Value::List(more)) => earlier.extend(more),
            (earlier, value) => {
                config.repeated.extend((!earlier.is_empty()).then_some(key));
                *earlier = value;
            }
        }
    }
}
