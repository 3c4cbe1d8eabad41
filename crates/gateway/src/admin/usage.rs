//! `GET /tidegate/v1/usage`: a report from the usage ledger.

use std::io::{self, ErrorKind, Write};

use bytes::Bytes;
use http::header::CONTENT_DISPOSITION;
use http::{HeaderName, HeaderValue, Request, StatusCode};
use tidegate_engine::{Engine, Refusal, Reply};
use tidegate_ledger::{Format, QueryText, ReportError, export, incompleteness};
use tidegate_policy::Class;

use super::{confined_team, parse_query};
use crate::pages::local_reply;

/// A reply is built in memory, so that a failure part of the way is an error and not a short file.
const MAX_REPORT_BYTES: usize = 64 << 20;

const WARNING: HeaderName = HeaderName::from_static("x-tidegate-warning");

struct CappedBuffer(Vec<u8>);

impl Write for CappedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_REPORT_BYTES {
            return Err(ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn invalid(message: impl Into<String>) -> Refusal {
    Refusal::new(Class::InvalidRequest, message)
}

/// Summing takes a while, so run this off the threads that serve calls.
pub(super) async fn handle(engine: &Engine, request: &Request<Bytes>) -> Result<Reply, Refusal> {
    let mut text: QueryText = parse_query(request)?;
    if let Some(own_team) = confined_team(request) {
        if text.team.as_ref().is_some_and(|team| *team != own_team) {
            let message = format!("this key is confined to the team `{own_team}`");
            return Err(Refusal::new(Class::Auth, message).with_status(StatusCode::FORBIDDEN));
        }
        text.team = Some(own_team);
    }
    let (format, query) = (text.format.unwrap_or(Format::Json), text.parse().map_err(invalid)?);
    let no_ledger = || Refusal::new(Class::NotFound, "this gateway has no store, so it keeps no usage ledger");
    let (ledger, mut body) = (engine.ledger().ok_or_else(no_ledger)?, CappedBuffer(Vec::new()));
    // A store that takes no writes may still be read, and health reports the failure.
    let _ = ledger.flush().await;
    export(ledger.store(), &query, format, &mut body).await.map_err(|error| match error {
        ReportError::Output(_) => invalid(format!(
            "this report is over {} MB; ask for fewer days or columns, or run `tidegate usage` with --data-dir or --redis",
            MAX_REPORT_BYTES >> 20
        )),
        ReportError::Store(_) => {
            tracing::warn!("{error}");
            let message = "the usage ledger cannot be read; the gateway's log says why";
            Refusal::new(Class::ServerError, message).with_status(StatusCode::INTERNAL_SERVER_ERROR)
        }
    })?;
    let mut reply =
        local_reply(if format == Format::Csv { "text/csv; charset=utf-8" } else { "application/json" }, body.0);
    let file_name = HeaderValue::from_static("attachment; filename=\"usage.csv\"");
    reply.headers_mut().extend((format == Format::Csv).then_some((CONTENT_DISPOSITION, file_name)));
    // CSV has no place for it.
    let warning = incompleteness(ledger.store(), &query).await.ok().flatten();
    reply.headers_mut().extend(warning.and_then(|text| Some((WARNING, text.try_into().ok()?))));
    Ok(reply)
}
