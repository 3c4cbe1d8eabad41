//! Stores large values in Temporal, but outside the run's history.
//!
//! A value is split into pages. Each page is the input of a workflow whose start is delayed by a century, so Temporal
//! keeps the page until the run terminates that workflow. Pages are addressed by content, so a conversation that grows
//! by appending stores each part once.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::messages::{BlobRef, Mail, to_json};
use super::{Record, StartWorkflow, TemporalApi};
use crate::chain::sha256;
use crate::{Command, Error, Name};

pub(super) const PAGE_BYTES: usize = 128 << 10;
pub(super) const MAX_CONCURRENT_REQUESTS: usize = 8;
pub(super) const PAGE_WORKFLOW: &str = "tidegate.page";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const CENTURY_SECS: u64 = 100 * 365 * 86_400;

/// A [`TemporalApi`] whose calls have a timeout, and whose errors name the server.
#[derive(Clone)]
pub(super) struct Server {
    pub api: Arc<dyn TemporalApi>,
    pub address: Name,
}

impl Server {
    pub async fn with_timeout<T>(
        &self,
        extra_secs: f64,
        call: impl Future<Output = Result<T, String>>,
    ) -> Result<T, Error> {
        let answer = tokio::time::timeout(REQUEST_TIMEOUT + Duration::from_secs_f64(extra_secs), call).await;
        let answer = answer.unwrap_or(Err("no answer in time".into()));
        answer.map_err(|cause| Error::Store(format!("Temporal at {}: {cause}", self.address)))
    }

    pub async fn request<T>(&self, call: impl Future<Output = Result<T, String>>) -> Result<T, Error> {
        self.with_timeout(0.0, call).await
    }

    /// Keeps `json` as the input of a workflow that never executes. Returns `false` if `id` is in use.
    pub async fn put(&self, id: String, workflow: &'static str, summary: &str, json: String) -> Result<bool, Error> {
        let launch = StartWorkflow {
            id,
            workflow,
            task_queue: "tidegate-pages".into(),
            input: json,
            memo: None,
            summary: summary.into(),
            replaces: true,
            delay: Some(CENTURY_SECS),
        };
        self.request(self.api.launch(launch)).await
    }

    /// What `put` has kept under `id`, even if its workflow has been terminated since.
    pub async fn get(&self, id: &str) -> Result<Option<String>, Error> {
        let first = self.request(self.api.history(id, false)).await?.unwrap_or_default().into_iter().next();
        Ok(if let Some(Record::Input(json)) = first { Some(json) } else { None })
    }

    pub fn blobs(&self, run: &Name) -> BlobStore {
        BlobStore { server: self.clone(), run: run.clone(), known: BTreeSet::new(), new_pages: Vec::new() }
    }
}

/// One run's pages.
pub(super) struct BlobStore {
    pub server: Server,
    run: Name,
    pub known: BTreeSet<String>,
    /// The pages added to `known` that the journal does not list yet.
    pub new_pages: Vec<String>,
}

impl BlobStore {
    pub fn id(&self, page: &str) -> String {
        format!("tidegate.page/{:.16}/{page}", sha256(&[&self.run]))
    }

    pub fn track_pages(&mut self, pages: &[String]) {
        self.new_pages.extend(pages.iter().filter(|page| self.known.insert((*page).clone())).cloned());
    }

    /// Serializes `value`. At most `inline` bytes stay in the message, and the rest is stored in pages.
    pub async fn pack(&mut self, value: &(impl Serialize + Sync), inline: usize) -> Result<BlobRef, Error> {
        let json = to_json(value);
        if json.len() <= inline {
            return Ok(BlobRef::Value(RawValue::from_string(json)?));
        }
        let (mut rest, mut pages, mut launches) = (json.as_str(), Vec::new(), Vec::new());
        while rest.len() > inline {
            let (part, after) = rest.split_at(rest.floor_char_boundary(PAGE_BYTES));
            let page = format!("{:.32}", sha256(&[part]));
            launches.extend((!self.known.contains(&page)).then(|| (self.id(&page), to_json(&part))));
            pages.push(page);
            rest = after;
        }
        let server = &self.server;
        let launches: Vec<_> = launches
            .into_iter()
            .map(|(id, json)| server.put(id, PAGE_WORKFLOW, "Part of a large value", json))
            .collect();
        stream::iter(launches).buffered(MAX_CONCURRENT_REQUESTS).try_collect::<Vec<_>>().await?;
        self.track_pages(&pages);
        Ok(BlobRef::Paged { pages, tail: rest.into() })
    }

    async fn read_page(&self, page: &str) -> Result<String, Error> {
        let part = self.server.get(&self.id(page)).await?.and_then(|json| serde_json::from_str::<String>(&json).ok());
        let missing =
            || Error::Damaged(format!("the page {} of the run {:?} is missing or altered", self.id(page), self.run));
        part.filter(|part| sha256(&[part]).starts_with(page)).ok_or_else(missing)
    }

    pub async fn unpack<T: DeserializeOwned>(&mut self, packed: &BlobRef) -> Result<T, Error> {
        let (pages, tail) = match packed {
            BlobRef::Value(json) => return Ok(serde_json::from_str(json.get())?),
            BlobRef::Paged { pages, tail } => (pages, tail),
        };
        let reads: Vec<_> = pages.iter().map(|page| self.read_page(page)).collect();
        let json: String = stream::iter(reads).buffered(MAX_CONCURRENT_REQUESTS).try_collect().await?;
        self.track_pages(pages);
        Ok(serde_json::from_str(&(json + tail))?)
    }

    /// Decodes a signal's command. Anyone can send a signal, so an invalid one is ignored and does not stop the run.
    pub async fn command(&mut self, mail: &Mail) -> Result<Option<Command>, Error> {
        let Some(packed) = &mail.command else { return Ok(None) };
        match self.unpack(packed).await {
            Err(error @ Error::Store(_)) => Err(error),
            command => Ok(command.ok()),
        }
    }

    /// Terminates the pages' workflows. Temporal then deletes them after its retention period, as it does the run's
    /// history.
    pub async fn release(&self, pages: &[String]) -> Result<(), Error> {
        let (server, ids): (_, Vec<_>) = (&self.server, pages.iter().map(|page| self.id(page)).collect());
        let terminations: Vec<_> = ids.iter().map(|id| server.request(server.api.terminate(id))).collect();
        stream::iter(terminations).buffered(MAX_CONCURRENT_REQUESTS).try_collect::<Vec<_>>().await.map(drop)
    }
}
