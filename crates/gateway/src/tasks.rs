//! The admin API's paths for durable tasks and their inbox.

use std::path::PathBuf;

use bytes::Bytes;
use http::{Method, Request, StatusCode};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tidegate_engine::{Refusal, wall_time};
use tidegate_policy::Class;
use tidegate_tasks::embedded::Desk;
use tidegate_tasks::{Answer, Choice, Command, Error, Filter, Json, Name, Signature};

pub(crate) enum Route {
    List,
    Show(Name),
    Cancel(Name),
    Retry(Name),
    Inbox,
    Answer,
}

impl Route {
    /// `path` is what follows `/tidegate/v1/`.
    pub fn of(method: &Method, path: &str) -> Option<Route> {
        let id = |id| Name::from(percent_decode_str(id).decode_utf8_lossy());
        Some(match (method, &path.split('/').collect::<Vec<_>>()[..]) {
            (&Method::GET, ["tasks"]) => Route::List,
            (&Method::GET, ["tasks", run]) => Route::Show(id(run)),
            (&Method::POST, ["tasks", run, "cancel"]) => Route::Cancel(id(run)),
            (&Method::POST, ["tasks", run, "retry"]) => Route::Retry(id(run)),
            (&Method::GET, ["inbox"]) => Route::Inbox,
            (&Method::POST, ["inbox"]) => Route::Answer,
            _ => return None,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Page {
    limit: Option<u32>,
    #[serde(default)]
    offset: u32,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    by: Option<String>,
    why: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Decision {
    run: Name,
    step: Option<Name>,
    entry: Option<u64>,
    choice: Choice,
    #[serde(default, deserialize_with = "tidegate_tasks::present")]
    value: Option<Json>,
    by: Option<String>,
    why: Option<String>,
}

impl Signed {
    fn signature(self) -> Result<Signature, Error> {
        Signature::new(self.by.as_deref().unwrap_or("admin API"), self.why)
    }
}

fn query<T: DeserializeOwned>(request: &Request<Bytes>) -> Result<T, Error> {
    serde_urlencoded::from_str(request.uri().query().unwrap_or_default())
        .map_err(|error| Error::invalid("query", error))
}

fn body<T: DeserializeOwned>(request: &Request<Bytes>) -> Result<T, Error> {
    serde_json::from_slice(if request.body().is_empty() { b"{}" } else { request.body() })
        .map_err(|error| Error::invalid("body", error))
}

fn list(name: &str, items: Option<Vec<impl Serialize>>) -> Result<String, Error> {
    Ok(format!(r#"{{"{name}":{}}}"#, serde_json::to_string(&items.unwrap_or_default())?))
}

fn answer(desk: Option<Desk>, route: Route, request: &Request<Bytes>) -> Result<String, Error> {
    let (run, command) = match route {
        Route::List => {
            let filter: Filter = query(request)?;
            return list("runs", desk.map(|desk| desk.list(&filter)).transpose()?);
        }
        Route::Inbox => {
            let Page { limit, offset } = query(request)?;
            return list("items", desk.map(|desk| desk.inbox(limit, offset)).transpose()?);
        }
        Route::Show(run) => return Ok(serde_json::to_string(&desk.ok_or(Error::NoSuchRun(run.clone()))?.show(&run)?)?),
        Route::Cancel(run) => (run, Command::Cancel(body::<Signed>(request)?.signature()?)),
        Route::Retry(run) => (run, Command::Retry(body::<Signed>(request)?.signature()?)),
        Route::Answer => {
            let Decision { run, step, entry, choice, value, by, why } = body(request)?;
            (
                run,
                Command::Answer(Answer {
                    in_time: false,
                    step,
                    entry,
                    choice,
                    value,
                    signature: Signed { by, why }.signature()?,
                }),
            )
        }
    };
    Ok(serde_json::to_string(&desk.ok_or(Error::NoSuchRun(run.clone()))?.command(&run, command)?)?)
}

pub(crate) async fn handle(
    data_dir: Option<PathBuf>,
    route: Route,
    request: Request<Bytes>,
) -> Result<String, Refusal> {
    let work = move || answer(data_dir.map_or(Ok(None), |dir| Desk::open(&dir, wall_time))?, route, &request);
    let answered = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(Error::Store(error.to_string())));
    answered.map_err(|error| match error {
        Error::Invalid { .. } => Refusal::new(Class::InvalidRequest, error.to_string()),
        Error::NoSuchRun(_) => Refusal::new(Class::NotFound, error.to_string()),
        Error::Conflict(_) => Refusal::new(Class::InvalidRequest, error.to_string()).with_status(StatusCode::CONFLICT),
        _ => Refusal::new(Class::ServerError, error.to_string()).with_status(StatusCode::INTERNAL_SERVER_ERROR),
    })
}
