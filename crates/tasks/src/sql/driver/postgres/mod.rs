//! Runs the journal's statements on Postgres.
//!
//! The statements of a transaction are sent together, when a result is needed or at the commit, so a commit of steps takes
//! one round trip however many runs it changes. Settings last for one transaction, which suits connection poolers.

mod io;
mod link;
mod schema;
mod tls;
mod url;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesOrdered;
use futures_util::{FutureExt, TryStreamExt};
use link::{CHANNEL, Link};
use parking_lot::Mutex;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
pub use url::PostgresUrl;

use super::{
    Access, Cells, Connection, Notice, OnNotice, Origin, Value, Visit, unexpected_writer, values, with_store_name,
};
use crate::Error;

/// The most statements to send at once, so that each group is answered well within the time limit.
const MAX_QUEUED: usize = 500;

/// Every query has an index for it. A plan that was cached while a table was small would scan the table instead.
const PLANNER_SETTINGS: &str = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off";

type Request = BoxFuture<'static, Result<Vec<Row>, tokio_postgres::Error>>;

pub struct Postgres {
    session: Mutex<Session>,
    process_id: u32,
}

/// A connection that is made again after it fails.
struct Session {
    url: PostgresUrl,
    max_stall: Duration,
    on_notice: OnNotice,
    wants_notices: Cell<bool>,
    link: RefCell<Option<Link>>,
    transaction: Cell<Option<Access>>,
    queued: RefCell<Vec<Request>>,
    notices: RefCell<BTreeSet<Notice>>,
}

pub fn exists(url: &PostgresUrl) -> Result<bool, Error> {
    let format = Session::new(url, Duration::ZERO, Arc::new(|_, _| {})).format();
    Ok(format.map_err(|error| with_store_name(error, url))? > 0)
}

impl Postgres {
    pub fn open(url: &PostgresUrl, max_stall: Duration, on_notice: OnNotice) -> Result<Postgres, Error> {
        let session = Session::new(url, max_stall, on_notice);
        session.migrate().map_err(|error| with_store_name(error, url))?;
        Ok(Postgres { session: session.into(), process_id: std::process::id() })
    }

    pub fn with<T>(&self, work: impl FnOnce(&dyn Connection) -> Result<T, Error>) -> Result<T, Error> {
        if self.process_id != std::process::id() {
            return Err(Error::Closed("these tasks belong to the process that this one was forked from"));
        }
        let session = self.session.lock();
        work(&*session).map_err(|error| with_store_name(error, &session.url))
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        // In a forked child, the connection's thread does not exist, and its socket belongs to the parent.
        if self.process_id != std::process::id() {
            let session = self.session.get_mut();
            std::mem::forget((session.link.take(), session.queued.take()));
        }
    }
}

fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(from_server), _) => from_server.message().into(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Error {
        match error.code() {
            Some(&SqlState::DIVISION_BY_ZERO) => unexpected_writer(),
            Some(&SqlState::INVALID_SQL_STATEMENT_NAME | &SqlState::DUPLICATE_PSTATEMENT) => Error::Store(format!(
                "{}; a connection pooler must support prepared statements, or run in session mode",
                describe(&error)
            )),
            Some(&SqlState::INSUFFICIENT_PRIVILEGE) => Error::Store(format!(
                "{}; the role needs CREATE on the database, or all rights on the schema `tidegate` and its tables",
                describe(&error)
            )),
            _ => Error::Store(describe(&error)),
        }
    }
}

impl Value<'_> {
    fn postgres_type(&self) -> Type {
        match self {
            Value::Integer(_) => Type::INT8,
            Value::Real(_) => Type::FLOAT8,
            Value::Text(_) => Type::TEXT,
        }
    }

    fn to_parameter(&self) -> Box<dyn ToSql + Send + Sync> {
        match self {
            Value::Integer(value) => Box::new(*value),
            Value::Real(value) => Box::new(*value),
            // Postgres refuses a NUL in text. JSON never has one, but an error message may.
            Value::Text(value) => Box::new(value.as_ref().map(|text| text.replace('\0', "\u{fffd}"))),
        }
    }
}

impl Cells for Row {
    fn integer(&self, column: usize) -> Result<Option<i64>, Error> {
        Ok(self.try_get(column)?)
    }

    fn real(&self, column: usize) -> Result<Option<f64>, Error> {
        Ok(self.try_get(column)?)
    }

    fn text(&self, column: usize) -> Result<Option<&str>, Error> {
        Ok(self.try_get(column)?)
    }
}

impl Session {
    fn new(url: &PostgresUrl, max_stall: Duration, on_notice: OnNotice) -> Session {
        let (wants_notices, link, transaction, queued, notices) = Default::default();
        Session { url: url.clone(), max_stall, on_notice, wants_notices, link, transaction, queued, notices }
    }

    /// Runs `work` on the connection. After an error the connection is closed, which also ends its transaction.
    fn with_link<T>(&self, work: impl FnOnce(&mut Link) -> Result<T, Error>) -> Result<T, Error> {
        let mut slot = self.link.borrow_mut();
        let mut link = match slot.take().filter(|link| !link.client.is_closed()) {
            Some(link) => link,
            None if self.transaction.get().is_some() => return Err(Error::Store("the connection was lost".into())),
            None => {
                self.queued.take();
                Link::connect(&self.url, self.on_notice.clone())?
            }
        };
        if self.wants_notices.get() {
            link.listen()?;
        }
        let value = work(&mut link)?;
        *slot = Some(link);
        Ok(value)
    }

    fn send_batch(&self, statements: String) -> Result<(), Error> {
        let client = self.with_link(|link| Ok(link.client.clone()))?;
        self.queued.borrow_mut().push(async move { client.batch_execute(&statements).await.map(|()| vec![]) }.boxed());
        Ok(())
    }

    fn send(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        let (client, statement) = self
            .with_link(|link| Ok((link.client.clone(), link.prepare(sql, values.iter().map(Value::postgres_type))?)))?;
        let parameters: Vec<_> = values.iter().map(Value::to_parameter).collect();
        let request = async move { client.query_raw(&statement, parameters).await?.try_collect().await };
        self.queued.borrow_mut().push(request.boxed());
        Ok(())
    }

    /// Sends the queued statements in order, and returns the rows of each.
    fn flush(&self) -> Result<Vec<Vec<Row>>, Error> {
        let requests: FuturesOrdered<Request> = self.queued.take().into_iter().collect();
        self.with_link(|link| link.wait(requests.try_collect()))
    }

    fn flush_and_commit(&self) -> Result<Vec<Vec<Row>>, Error> {
        let notices = self.notices.take();
        if !notices.is_empty() {
            let payloads =
                self.with_link(|link| Ok(notices.iter().map(|notice| link.payload(notice)).collect::<Vec<_>>()))?;
            self.send(
                "SELECT pg_notify(?1, unnest(string_to_array(?2, chr(10))))",
                values![CHANNEL, payloads.join("\n")],
            )?;
        }
        self.send_batch("COMMIT".into())?;
        let results = self.flush()?;
        self.transaction.set(None);
        notices.into_iter().for_each(|notice| (self.on_notice)(notice, Origin::This));
        Ok(results)
    }

    /// Begins a transaction. A writer takes its lock with the statement `lock`.
    fn begin_with(&self, access: Access, lock: &str) -> Result<(), Error> {
        self.send_batch(match access {
            Access::Read => format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {PLANNER_SETTINGS}"),
            // A commit must be on disk before a step runs. A stricter setting is left as it is. The function
            // `commit_step` does the same.
            Access::Write => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; {PLANNER_SETTINGS};
                 SET LOCAL idle_in_transaction_session_timeout = {};
                 SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
                 {lock}",
                self.max_stall.as_millis()
            ),
        })?;
        self.transaction.set(Some(access));
        Ok(())
    }
}

impl Connection for Session {
    fn is_postgres(&self) -> bool {
        true
    }

    fn begin(&self, access: Access) -> Result<(), Error> {
        self.begin_with(access, "LOCK TABLE tidegate.format IN EXCLUSIVE MODE")
    }

    fn commit(&self) -> Result<(), Error> {
        self.flush_and_commit().map(drop)
    }

    fn query_and_commit(&self, sql: &str, visit: Visit) -> Result<(), Error> {
        let index = self.queued.borrow().len();
        self.send(sql, &[])?;
        self.flush_and_commit()?[index].iter().try_for_each(|row| visit(row))
    }

    fn rollback(&self) {
        if self.transaction.get().is_some() {
            drop((self.queued.take(), self.notices.take()));
            // The first poll queues the request. Its answer is not needed: it fails only if the connection is lost.
            let _ = self.with_link(|link| Ok(link.client.batch_execute("ROLLBACK").now_or_never()));
            self.transaction.set(None);
        }
    }

    fn execute(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        self.send(sql, values)?;
        if self.transaction.get().is_none() || self.queued.borrow().len() >= MAX_QUEUED {
            self.flush()?;
        }
        Ok(())
    }

    fn execute_expecting_change(&self, sql: &str, values: &[Value]) -> Result<(), Error> {
        // The server has to raise the error, since the commit is sent before this statement is answered.
        self.execute(&format!("WITH changed AS ( {sql} RETURNING 1) SELECT 1 / count(*) FROM changed"), values)
    }

    fn query(&self, sql: &str, values: &[Value], visit: Visit) -> Result<(), Error> {
        self.send(sql, values)?;
        self.flush()?.pop().iter().flatten().try_for_each(|row| visit(row))
    }

    fn listen(&self) {
        self.wants_notices.set(true);
    }

    fn notify(&self, notice: Notice) {
        self.notices.borrow_mut().insert(notice);
    }
}
