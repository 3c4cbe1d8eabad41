//! Reads the requests from a file in OpenAI's batch format.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use http::{HeaderMap, Method, Uri};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tidegate_tasks::{Json, MAX_VALUE_BYTES};
use tidegate_wire::{Api, Endpoint, Operation, Scan, scan};

/// A request's id is this and a digest.
pub const ID_PREFIX: &str = "batch_req_";

/// A request's `custom_id`. Its JSON type is kept, so that the output repeats the id exactly as given.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "`custom_id` has to be text or a whole number")]
pub enum CustomId {
    Text(String),
    Number(i64),
}

impl std::fmt::Display for CustomId {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            CustomId::Text(text) => text.fmt(f),
            CustomId::Number(number) => number.fmt(f),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub custom_id: CustomId,
    #[serde(default, skip_serializing)]
    method: Option<String>,
    pub url: String,
    pub body: Json,
}

impl Request {
    pub fn endpoint(&self) -> anyhow::Result<(Uri, Endpoint, Api)> {
        // Azure's batch files omit the `/v1` prefix.
        let lacks_version =
            ["/chat/completions", "/completions", "/responses", "/embeddings"].contains(&self.url.as_str());
        let prefix = if lacks_version { "/v1" } else { "" };
        let uri = format!("{prefix}{}", self.url).parse::<Uri>().ok().filter(|uri| uri.authority().is_none());
        let endpoint = uri.as_ref().and_then(|uri| Endpoint::of(&Method::POST, uri, &HeaderMap::new()));
        match uri.zip(endpoint) {
            Some((uri, endpoint @ Endpoint { operation: Operation::Governed(api), .. })) => Ok((uri, endpoint, api)),
            _ => bail!("`url` must be the path of a model call, such as /v1/chat/completions"),
        }
    }

    /// Validates the request, and scans its body.
    pub fn scan(&self) -> anyhow::Result<Scan> {
        ensure!(self.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case("POST")), "`method` must be POST");
        let (_, endpoint, api) = self.endpoint()?;
        let scan = scan(api, self.body.as_str().as_bytes()).context("`body`")?;
        ensure!(!scan.demand.streamed && !endpoint.streamed, "a request in a batch cannot be streamed");
        Ok(scan)
    }

    /// The request's id in the output. It is a digest, so an edited request gets a new id.
    pub fn id(&self) -> String {
        format!("{ID_PREFIX}{}", Json::of(self).unwrap_or_default().digest())
    }
}

fn parse_line(line: &[u8]) -> anyhow::Result<Option<Request>> {
    let trimmed = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    ensure!(!trimmed.starts_with(b"["), "it is a JSON array; write one request on each line, as `jq -c '.[]'` does");
    if trimmed.windows(3).any(|bytes| bytes == b"}\r{" || bytes == b"}\r\r") {
        bail!("its lines end in a carriage return alone; save the file with LF or CRLF line ends");
    }
    // The request becomes a run's input, which may have at most `MAX_VALUE_BYTES`. The 100 bytes are a margin.
    ensure!(line.len() <= MAX_VALUE_BYTES - 100, "it has over {} MB", MAX_VALUE_BYTES >> 20);
    let text = std::str::from_utf8(trimmed).ok().filter(|text| !text.contains('\0'));
    let text = text.context("the file has to be UTF-8")?.trim();
    let request = (!text.is_empty()).then(|| serde_json::from_str(text)).transpose();
    request.with_context(|| expected_form(text))
}

/// The form of a line, with an example if `text` is in a vendor's own batch format.
fn expected_form(text: &str) -> String {
    const FORM: &str = "each line has to be one JSON object with `custom_id`, `url` and `body`";
    let fields = serde_json::from_str::<HashMap<String, IgnoredAny>>(text).unwrap_or_default();
    let native =
        [("params", "Anthropic", "/v1/messages"), ("request", "Gemini", "/v1beta/models/MODEL:generateContent")];
    match native.into_iter().find(|(field, ..)| fields.contains_key(*field)) {
        Some((field, vendor, url)) => format!(
            r#"this is {vendor}'s own batch format; write {{"custom_id": "a", "url": "{url}", "body": {{...}}}}, with its `{field}` as the body"#
        ),
        None => FORM.into(),
    }
}

/// The input file, which can be read more than once.
pub struct Input {
    pub path: PathBuf,
    file: File,
}

impl Input {
    /// Opens the input. A pipe is first copied to a temporary file.
    pub fn open(path: &Path) -> anyhow::Result<Input> {
        let open = || -> std::io::Result<File> {
            let mut file = File::open(path)?;
            if file.metadata()?.is_file() {
                return Ok(file);
            }
            let mut copy = tempfile::tempfile()?;
            std::io::copy(&mut file, &mut copy)?;
            Ok(copy)
        };
        Ok(Input { path: path.into(), file: open().with_context(|| format!("cannot read {}", path.display()))? })
    }

    /// Stands in for a file that cannot be read.
    pub fn empty(path: &Path) -> anyhow::Result<Input> {
        Ok(Input { path: path.into(), file: tempfile::tempfile()? })
    }

    /// Iterates over the requests with their line numbers. Blank lines are skipped.
    pub fn requests(&self) -> anyhow::Result<impl Iterator<Item = (usize, anyhow::Result<Request>)> + use<>> {
        let mut reader = BufReader::new(self.file.try_clone()?);
        reader.rewind()?;
        let mut read_line = move || -> std::io::Result<Vec<u8>> {
            let mut line = Vec::new();
            let length = reader.by_ref().take(MAX_VALUE_BYTES as u64).read_until(b'\n', &mut line)?;
            if length == MAX_VALUE_BYTES && !line.ends_with(b"\n") {
                reader.skip_until(b'\n')?;
            }
            Ok(line)
        };
        let mut has_failed = false;
        let lines = std::iter::from_fn(move || match read_line() {
            Ok(line) => (!line.is_empty()).then(|| parse_line(&line)),
            Err(error) => (!std::mem::replace(&mut has_failed, true)).then(|| Err(error.into())),
        });
        Ok((1..).zip(lines).filter_map(|(number, request)| Some((number, request.transpose()?))))
    }
}
