//! The requests of a file in OpenAI's batch format.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, bail, ensure};
use http::{HeaderMap, Method, Uri};
use serde::{Deserialize, Serialize};
use tidegate_tasks::{Json, LARGEST_VALUE};
use tidegate_wire::{Api, Endpoint, Operation, scan};

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub custom_id: String,
    #[serde(default, skip_serializing)]
    method: Option<String>,
    pub url: String,
    pub body: Json,
}

impl Request {
    pub fn endpoint(&self) -> anyhow::Result<(Uri, Endpoint, Api)> {
        let uri = self.url.parse::<Uri>().ok().filter(|uri| uri.authority().is_none());
        let endpoint = uri.as_ref().and_then(|uri| Endpoint::of(&Method::POST, uri, &HeaderMap::new()));
        match uri.zip(endpoint) {
            Some((uri, endpoint @ Endpoint { operation: Operation::Governed(api), .. })) => Ok((uri, endpoint, api)),
            _ => bail!("`url` must be the path of a model call, such as /v1/chat/completions"),
        }
    }

    /// Whether sending it twice could only cost money. `Err` if it cannot be sent at all.
    pub fn is_replayable(&self) -> anyhow::Result<bool> {
        ensure!(self.method.as_ref().is_none_or(|method| method.eq_ignore_ascii_case("POST")), "`method` must be POST");
        let (_, endpoint, api) = self.endpoint()?;
        let scan = scan(api, self.body.as_str().as_bytes()).context("`body`")?;
        ensure!(!scan.demand.streamed && !endpoint.streamed, "a request in a batch cannot be streamed");
        Ok(scan.replayable)
    }

    /// Its id in the output, which shows whether it has been edited since.
    pub fn id(&self) -> String {
        format!("batch_req_{}", Json::of(self).unwrap_or_default().digest())
    }
}

fn parse(line: &[u8]) -> anyhow::Result<Option<Request>> {
    ensure!(line.len() <= LARGEST_VALUE - 100, "it has over {} MB", LARGEST_VALUE >> 20);
    let text = std::str::from_utf8(line).context("the file has to be UTF-8")?.trim_start_matches('\u{feff}').trim();
    ensure!(!text.contains('\0'), "the file has to be UTF-8");
    let request = (!text.is_empty()).then(|| serde_json::from_str(text)).transpose();
    request.context("each line has to be one JSON object with `custom_id`, `url` and `body`")
}

/// Each request with the number of its line. Blank lines are passed over.
pub fn requests(path: &Path) -> anyhow::Result<impl Iterator<Item = (usize, anyhow::Result<Request>)> + use<>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(file.metadata()?.is_file(), "{} has to be a file, since it is read twice", path.display());
    let mut reader = BufReader::new(file);
    let lines = std::iter::from_fn(move || {
        let mut line = Vec::new();
        match reader.by_ref().take(LARGEST_VALUE as u64).read_until(b'\n', &mut line) {
            Ok(0) => None,
            read => Some(read.map_err(anyhow::Error::from).and_then(|_| parse(&line))),
        }
    });
    Ok((1..).zip(lines).filter_map(|(number, request)| Some((number, request.transpose()?))))
}
