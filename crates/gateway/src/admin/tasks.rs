//! The admin API's paths for durable tasks and their inbox.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, Request, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tidegate_engine::{Engine, Payload, Refusal, Reply, wall_time};
use tidegate_policy::Class;
use tidegate_tasks::sql::{Location, SqlClient};
use tidegate_tasks::{
    Answer, Attribution, Choice, Command, Error, Inbox, Json, Name, ProgressCursor, RunOptions, RunStore, Start,
    checked_run_id,
};

use super::{json_reply, parse_body, parse_query, percent_decode, request_grant};
use crate::pages::local_reply;
use crate::state::GatewayState;

const DEFAULT_AUDIT_PAGE_SIZE: u32 = 500;

pub enum Route {
    List,
    Start,
    Progress(String),
    Send(String),
    Show(String),
    Audit(String),
    Cancel(String),
    Retry(String),
    Inbox,
    Answer,
}

impl Route {
    /// `path` is what follows `/tidegate/v1/`.
    pub fn parse(method: &Method, path: &str) -> Option<Route> {
        Some(match (method, &path.split('/').collect::<Vec<_>>()[..]) {
            (&Method::GET, ["tasks"]) => Route::List,
            (&Method::POST, ["tasks"]) => Route::Start,
            (&Method::GET, ["tasks", run, "events"]) => Route::Progress(percent_decode(run)),
            (&Method::POST, ["tasks", run, "send"]) => Route::Send(percent_decode(run)),
            (&Method::GET, ["tasks", run]) => Route::Show(percent_decode(run)),
            (&Method::GET, ["tasks", run, "audit"]) => Route::Audit(percent_decode(run)),
            (&Method::POST, ["tasks", run, "cancel"]) => Route::Cancel(percent_decode(run)),
            (&Method::POST, ["tasks", run, "retry"]) => Route::Retry(percent_decode(run)),
            (&Method::GET, ["inbox"]) => Route::Inbox,
            (&Method::POST, ["inbox"]) => Route::Answer,
            _ => return None,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PageQuery {
    limit: Option<u32>,
    #[serde(default)]
    offset: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SignatureFields {
    by: Option<String>,
    why: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decision {
    run: String,
    step: Option<Name>,
    entry: Option<u64>,
    choice: Choice,
    #[serde(default, deserialize_with = "tidegate_tasks::present")]
    value: Option<Json>,
    by: Option<String>,
    why: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewRun {
    task: String,
    id: String,
    #[serde(default)]
    input: Json,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewEvent {
    name: String,
    id: Option<String>,
    #[serde(default)]
    value: Json,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProgressQuery {
    #[serde(default)]
    after: u64,
}

impl SignatureFields {
    /// Builds the record of who decided and why, for the audit trail. The Tidegate key's name comes first, because
    /// that name is authenticated and `by` is not.
    fn signature(self, request: &Request<Bytes>) -> Result<Attribution, Refusal> {
        let by = match (request_grant(request), self.by) {
            (Some(grant), Some(by)) if by != grant.name => format!("{}, for {by}", grant.name),
            (Some(grant), _) => grant.name.clone(),
            (None, by) => by.unwrap_or("admin API".into()),
        };
        Attribution::new(&by, self.why).map_err(to_refusal)
    }
}

/// Collects one page of journal entries from a run's export, which is written to it as JSON lines. It skips the lines
/// between entries, which hold large values. `count` is the number of entries on all pages.
#[derive(Default, Serialize)]
struct AuditPage {
    count: u32,
    entries: Vec<Box<RawValue>>,
    #[serde(skip)]
    page_range: std::ops::Range<u32>,
    #[serde(skip)]
    line: Vec<u8>,
}

impl Write for AuditPage {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.line.extend_from_slice(bytes);
        if self.line.ends_with(b"}\n") {
            if serde_json::from_slice::<BTreeMap<&str, &RawValue>>(&self.line)?.contains_key("entry") {
                if self.page_range.contains(&self.count) {
                    self.entries.push(serde_json::from_slice(&self.line)?);
                }
                self.count += 1;
            }
            self.line.clear();
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

fn to_refusal(error: Error) -> Refusal {
    match error {
        Error::Invalid { .. } => Refusal::new(Class::InvalidRequest, error.to_string()),
        Error::NoSuchRun(_) => Refusal::new(Class::NotFound, error.to_string()),
        Error::Conflict(_) => Refusal::new(Class::InvalidRequest, error.to_string()).with_status(StatusCode::CONFLICT),
        _ => Refusal::new(Class::ServerError, error.to_string()).with_status(StatusCode::INTERNAL_SERVER_ERROR),
    }
}

/// Streams a run's progress as server-sent events, until the run ends or the gateway shuts down.
fn progress_reply(engine: Arc<Engine>, store: RunStore, run: Name, after: u64) -> Reply {
    let pages = stream::try_unfold(Some(ProgressCursor::after(after)), move |cursor| {
        let (store, run, cursor) = (store.clone(), run.clone(), cursor.filter(|_| !engine.is_shutting_down()));
        async move {
            let Some(cursor) = cursor else { return Ok::<_, Error>(None) };
            let page = store.progress(&run, cursor).await?;
            Ok(Some((page.to_sse(), page.next_cursor())))
        }
    });
    // The comment sends the headers at once.
    let frames = stream::iter([Ok(":\n\n".into())]).chain(pages).map_ok(|text| Frame::data(Bytes::from(text)));
    local_reply("text/event-stream", "").map(|_| Payload::arriving(StreamBody::new(frames)))
}

pub(super) async fn handle(state: &GatewayState, route: Route, request: &Request<Bytes>) -> Result<Reply, Refusal> {
    // The SQLite store does not exist until a task has been run with this data directory.
    let store = match (&state.run_store, state.engine.settings().data_dir.clone().map(Location::Sqlite)) {
        (Some(store), _) => Some(store.clone()),
        (None, Some(dir)) if matches!(route, Route::Start) => {
            Some(RunStore::Sql(SqlClient::open(&dir, wall_time).map_err(to_refusal)?))
        }
        (None, Some(dir)) => SqlClient::open_existing(&dir, wall_time).map_err(to_refusal)?.map(RunStore::Sql),
        (None, None) => None,
    };
    let store_for = |run: &str| store.as_ref().ok_or_else(|| to_refusal(Error::NoSuchRun(run.into())));
    let (run, command) = match route {
        Route::List => {
            let filter = parse_query(request)?;
            let runs = if let Some(store) = &store { store.list(filter).await } else { Ok(vec![]) };
            return Ok(json_reply(&BTreeMap::from([("runs", runs.map_err(to_refusal)?)])));
        }
        Route::Start => {
            let NewRun { task, id, input } = parse_body(request)?;
            let no_store = || Error::Conflict("this gateway has no data directory".into());
            let started = async {
                let start = Start { id: checked_run_id(&id)?, run_options: RunOptions::by_name(&task)?, input };
                store.as_ref().ok_or_else(no_store)?.start(start).await
            };
            let is_new = started.await.map_err(to_refusal)?;
            return Ok(json_reply(&serde_json::json!({"run": id, "new": is_new})));
        }
        Route::Progress(run) => {
            // A browser that reconnects repeats its query, and adds this header.
            let resumed = request.headers().get("last-event-id").and_then(|id| id.to_str().ok()?.parse().ok());
            let (after, store) = (resumed.unwrap_or(parse_query::<ProgressQuery>(request)?.after), store_for(&run)?);
            store.show(&run).await.map_err(to_refusal)?;
            return Ok(progress_reply(state.engine.clone(), store.clone(), run.into(), after));
        }
        Route::Send(run) => {
            let NewEvent { name, id, value } = parse_body(request)?;
            (run, Command::send(&name, value, id.as_deref(), wall_time()).map_err(to_refusal)?)
        }
        Route::Inbox => {
            let filter = parse_query(request)?;
            let inbox = if let Some(store) = &store { store.inbox(&filter).await } else { Ok(Inbox::default()) };
            return Ok(json_reply(&inbox.map_err(to_refusal)?));
        }
        Route::Show(run) => return Ok(json_reply(&store_for(&run)?.show(&run).await.map_err(to_refusal)?)),
        Route::Audit(run) => {
            let PageQuery { limit, offset } = parse_query(request)?;
            let page_range = offset..offset.saturating_add(limit.unwrap_or(DEFAULT_AUDIT_PAGE_SIZE));
            let mut page = AuditPage { page_range, ..AuditPage::default() };
            store_for(&run)?.export(Some(&run), &mut page).await.map_err(to_refusal)?;
            return Ok(json_reply(&page));
        }
        Route::Cancel(run) => (run, Command::Cancel(parse_body::<SignatureFields>(request)?.signature(request)?)),
        Route::Retry(run) => (run, Command::Retry(parse_body::<SignatureFields>(request)?.signature(request)?)),
        Route::Answer => {
            let Decision { run, step, entry, choice, value, by, why } = parse_body(request)?;
            let attribution = SignatureFields { by, why }.signature(request)?;
            (run, Command::Answer(Answer { in_time: false, step, entry, choice, value, attribution }))
        }
    };
    Ok(json_reply(&store_for(&run)?.command(&run, command).await.map_err(to_refusal)?))
}
