//! Keeps the jobs and their requests in the state directory, and this run's unanswered requests in a temporary file.

use std::path::Path;

use rusqlite::types::Type;
use rusqlite::{Connection, OpenFlags, OptionalExtension, Row, params};
use serde::de::DeserializeOwned;
use tidegate_policy::Charge;
use tidegate_store::{Database, Schema};
use tidegate_tasks::KeyCounter;
use tidegate_wire::batch_api::JobLimits;

use super::deadline::Deadline;
use super::job::{Job, Size};
use crate::batch::failure::Failure;
use crate::batch::input::CustomId;

const FILE_NAME: &str = "jobs.db";
const SCHEMA: Schema = Schema {
    migrations: &["
        CREATE TABLE jobs (name TEXT PRIMARY KEY, job TEXT NOT NULL);
        CREATE TABLE submitted (
            job TEXT, position INTEGER, id TEXT NOT NULL UNIQUE, custom_id TEXT NOT NULL, PRIMARY KEY (job, position)
        ) WITHOUT ROWID;
        CREATE TABLE deadline (only INTEGER PRIMARY KEY, deadline TEXT NOT NULL)"],
    synced: true,
};
/// A request leaves `pending` when it is answered, fails, or is left to an ordinary call. It is waiting unless it is
/// also in `submitted`. A request with no lane cannot be put in a job.
const TEMPORARY_TABLES: &str = "
    CREATE TEMP TABLE pending (
        number INTEGER PRIMARY KEY, id TEXT UNIQUE, custom_id TEXT, lane INTEGER, is_waiting INTEGER, weight INTEGER,
        bytes INTEGER, input_tokens INTEGER, output_tokens INTEGER, usd REAL, tries INTEGER DEFAULT 0, error TEXT
    );
    CREATE INDEX temp.waiting ON pending (is_waiting, lane);
    CREATE TEMP TABLE bodies (number INTEGER PRIMARY KEY, body TEXT);
    PRAGMA temp.journal_mode = MEMORY";
const IN_JOB: &str = "id IN (SELECT id FROM submitted WHERE job = ?1)";
/// More than any vendor's format adds around a request's body.
const FRAMING_BYTES: usize = 160;

/// A request in the form that a job needs.
pub struct Batchable {
    pub lane: usize,
    pub body: String,
    pub weight: u64,
    pub hold: Charge,
}

/// A request that has been taken out of the pending ones.
pub struct Taken {
    pub id: String,
    pub custom_id: CustomId,
    /// Its last error in a job.
    pub error: Option<Failure>,
}

/// Selects pending requests.
#[derive(Clone, Copy)]
pub enum Which<'a> {
    One(&'a str),
    /// In a job, at a position.
    At(&'a str, u64),
    /// In a job, and tried at least this many times.
    InJob(&'a str, u32),
    Waiting,
    /// Waiting in a lane, or in none.
    WaitingIn(Option<usize>),
}

pub struct JobStore(Database);

fn json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    let failure =
        |error: serde_json::Error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into());
    serde_json::from_str(&row.get::<_, String>(column)?).map_err(failure)
}

fn size_at(row: &Row, first: usize) -> rusqlite::Result<Size> {
    let count = |offset: usize| row.get::<_, i64>(first + offset).map(|count| count as u64);
    Ok(Size { requests: count(0)?, input_tokens: count(1)?, output_tokens: count(2)?, usd: row.get(first + 3)? })
}

fn save(connection: &Connection, job: &Job) -> anyhow::Result<()> {
    connection.execute("REPLACE INTO jobs VALUES (?1, ?2)", [&job.name, &serde_json::to_string(job)?])?;
    Ok(())
}

impl JobStore {
    pub fn exists_in(state_dir: &Path) -> bool {
        state_dir.join(FILE_NAME).exists()
    }

    pub fn open(state_dir: &Path) -> anyhow::Result<JobStore> {
        let store = JobStore(Database::open(Some(state_dir), FILE_NAME, SCHEMA)?);
        store.with(|connection| Ok(connection.execute_batch(TEMPORARY_TABLES)?))?;
        Ok(store)
    }

    /// The ids of the requests in jobs that a provider may have. It changes nothing.
    pub fn peek(state_dir: Option<&Path>) -> anyhow::Result<KeyCounter> {
        let ids = KeyCounter::new()?;
        let Some(state_dir) = state_dir.filter(|state_dir| JobStore::exists_in(state_dir)) else { return Ok(ids) };
        let connection = Connection::open_with_flags(state_dir.join(FILE_NAME), OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        let mut jobs = connection.prepare("SELECT job FROM jobs")?;
        let mut requests = connection.prepare("SELECT id FROM submitted WHERE job = ?1")?;
        for job in jobs.query_map([], |row| json::<Job>(row, 0))? {
            let job = job?;
            if job.may_be_at_provider() {
                for id in requests.query_map([&job.name], |row| row.get::<_, String>(0))? {
                    ids.add(&id?)?;
                }
            }
        }
        Ok(ids)
    }

    /// Closes the store, and deletes it if it has no jobs.
    pub fn close(self, state_dir: &Path) -> anyhow::Result<()> {
        let is_empty = self.jobs()?.is_empty();
        drop(self);
        if is_empty {
            std::fs::remove_file(state_dir.join(FILE_NAME))?;
            // This fails if the directory also has the state of ordinary calls.
            let _ = std::fs::remove_dir(state_dir);
        }
        Ok(())
    }

    fn with<T>(&self, work: impl FnOnce(&mut Connection) -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.0.with(work)?.map_err(|error| match error.is::<rusqlite::Error>() {
            true => error.context(format!("cannot use {} or its temporary file", self.0.name())),
            false => error,
        })
    }

    fn execute(&self, sql: &str, parameters: impl rusqlite::Params) -> anyhow::Result<()> {
        self.with(|connection| Ok(connection.prepare_cached(sql)?.execute(parameters).map(drop)?))
    }

    fn query<T>(
        &self,
        sql: &str,
        parameters: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> anyhow::Result<Vec<T>> {
        self.with(|connection| {
            Ok(connection.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
        })
    }

    /// Makes the changes of `work` in one transaction, which is much faster than one for each.
    pub fn together<T>(&self, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        self.execute("BEGIN", [])?;
        let result = work();
        let committed = self.execute("COMMIT", []);
        result.and_then(|value| committed.map(|()| value))
    }

    pub fn deadline(&self) -> anyhow::Result<Option<Deadline>> {
        Ok(self.query("SELECT deadline FROM deadline", [], |row| json(row, 0))?.pop())
    }

    pub fn set_deadline(&self, deadline: &Deadline) -> anyhow::Result<()> {
        self.execute("REPLACE INTO deadline VALUES (0, ?1)", [serde_json::to_string(deadline)?])
    }

    pub fn jobs(&self) -> anyhow::Result<Vec<Job>> {
        self.query("SELECT job FROM jobs", [], |row| json(row, 0))
    }

    pub fn save(&self, job: &Job) -> anyhow::Result<()> {
        self.with(|connection| save(connection, job))
    }

    pub fn add_pending(&self, id: &str, custom_id: &CustomId, request: Option<Batchable>) -> anyhow::Result<()> {
        let insert = "
            INSERT INTO pending (id, custom_id, is_waiting, lane, weight, bytes, input_tokens, output_tokens, usd)
            VALUES (?1, ?2, NOT EXISTS (SELECT 1 FROM submitted WHERE id = ?1), ?3, ?4, ?5, ?6, ?7, ?8)";
        let lane = request.as_ref().map(|request| request.lane as i64);
        let (body, weight, hold) =
            request.map(|request| (request.body, request.weight, request.hold)).unwrap_or_default();
        let [weight, bytes, input, output] =
            [weight, (body.len() + FRAMING_BYTES) as u64, hold.usage.input, hold.usage.output]
                .map(|count| count as i64);
        self.execute(
            insert,
            params![id, serde_json::to_string(custom_id)?, lane, weight, bytes, input, output, hold.usd],
        )?;
        self.execute("INSERT INTO bodies VALUES (last_insert_rowid(), ?1)", [body])
    }

    pub fn has_waiting(&self, lane: usize) -> anyhow::Result<bool> {
        let select = "SELECT 1 FROM pending WHERE is_waiting = 1 AND lane = ?1 LIMIT 1";
        Ok(!self.query(select, [lane as i64], |_| Ok(()))?.is_empty())
    }

    pub fn has_pending_in(&self, job: &str) -> anyhow::Result<bool> {
        let select = "SELECT 1 FROM submitted CROSS JOIN pending USING (id) WHERE job = ?1 LIMIT 1";
        Ok(!self.query(select, [job], |_| Ok(()))?.is_empty())
    }

    pub fn pending_by_lane(&self) -> anyhow::Result<Vec<(usize, Size)>> {
        let select = "
            SELECT lane, count(*), sum(input_tokens), sum(output_tokens), total(usd) FROM pending
            WHERE lane NOTNULL GROUP BY lane";
        self.query(select, [], |row| Ok((row.get::<_, i64>(0)? as usize, size_at(row, 1)?)))
    }

    /// Puts a lane's first waiting requests in `job`, sets its size, and stores it. It gets at least one request.
    pub fn fill(&self, job: &mut Job, lane: usize, max_requests: u64, limits: JobLimits) -> anyhow::Result<()> {
        self.with(|connection| {
            let transaction = connection.transaction()?;
            let select = "
                SELECT id, custom_id, weight, bytes, 1, input_tokens, output_tokens, usd FROM pending
                WHERE is_waiting = 1 AND lane = ?1 ORDER BY number";
            let (mut select, mut insert) =
                (transaction.prepare(select)?, transaction.prepare("INSERT INTO submitted VALUES (?1, ?2, ?3, ?4)")?);
            let (mut rows, mut weight, mut bytes) = (select.query([lane as i64])?, 0, 0);
            while let Some(row) = rows.next()? {
                (weight, bytes) = (weight + row.get::<_, i64>(2)? as u64, bytes + row.get::<_, i64>(3)? as u64);
                let (size, request) = (&mut job.size, size_at(row, 4)?);
                if size.requests > 0
                    && (size.requests >= max_requests || weight > limits.requests || bytes > limits.bytes)
                {
                    break;
                }
                insert.execute(params![
                    job.name,
                    size.requests as i64,
                    row.get::<_, String>(0)?,
                    row.get::<_, String>(1)?
                ])?;
                size.requests += 1;
                size.input_tokens += request.input_tokens;
                size.output_tokens += request.output_tokens;
                size.usd += request.usd;
            }
            drop(rows);
            drop((select, insert));
            transaction.execute(&format!("UPDATE pending SET is_waiting = 0 WHERE {IN_JOB}"), [&job.name])?;
            save(&transaction, job)?;
            Ok(transaction.commit()?)
        })
    }

    /// Calls `on_request` with the id and body of each request in a job that was just filled, in order.
    pub fn read_bodies(
        &self,
        job: &str,
        mut on_request: impl FnMut(&str, &str) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.with(|connection| {
            let mut select = connection.prepare(
                "SELECT id, body FROM submitted CROSS JOIN pending USING (id) CROSS JOIN bodies USING (number)
                 WHERE job = ?1 ORDER BY position",
            )?;
            let mut rows = select.query([job])?;
            while let Some(row) = rows.next()? {
                on_request(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?)?;
            }
            Ok(())
        })
    }

    /// The `custom_id` that a request had when it was put in a job.
    pub fn submitted_custom_id(&self, id: &str) -> anyhow::Result<Option<CustomId>> {
        let select = "SELECT custom_id FROM submitted WHERE id = ?1";
        self.with(|connection| Ok(connection.query_row(select, [id], |row| json(row, 0)).optional()?))
    }

    pub fn is_submitted(&self, id: &str) -> anyhow::Result<bool> {
        Ok(self.submitted_custom_id(id)?.is_some())
    }

    pub fn note_error(&self, id: &str, error: &Failure) -> anyhow::Result<()> {
        self.execute("UPDATE pending SET error = ?2 WHERE id = ?1", [id, &serde_json::to_string(error)?])
    }

    pub fn count_try(&self, job: &str) -> anyhow::Result<()> {
        self.execute(&format!("UPDATE pending SET tries = tries + 1 WHERE {IN_JOB}"), [job])
    }

    /// Removes requests from the pending ones, and passes each to `on_taken`, which must not use the store.
    pub fn take(&self, which: Which, mut on_taken: impl FnMut(Taken) -> anyhow::Result<()>) -> anyhow::Result<()> {
        let (condition, text, number) = match which {
            Which::One(id) => ("id = ?1".into(), id, None),
            Which::At(job, position) => {
                ("id = (SELECT id FROM submitted WHERE job = ?1 AND position = ?2)".into(), job, Some(position as i64))
            }
            Which::InJob(job, tries) => (format!("{IN_JOB} AND tries >= ?2"), job, Some(tries.into())),
            Which::Waiting => ("is_waiting = 1".into(), "", None),
            Which::WaitingIn(lane) => ("is_waiting = 1 AND lane IS ?2".into(), "", lane.map(|lane| lane as i64)),
        };
        self.with(|connection| {
            let delete =
                format!("DELETE FROM pending WHERE {condition} RETURNING id, custom_id, ifnull(error, 'null')");
            let mut delete = connection.prepare_cached(&delete)?;
            let (parameters, count) = (params![text, number], delete.parameter_count());
            let mut rows = delete.query(&parameters[..count])?;
            while let Some(row) = rows.next()? {
                on_taken(Taken { id: row.get(0)?, custom_id: json(row, 1)?, error: json(row, 2)? })?;
            }
            Ok(())
        })
    }

    /// Lets a settled job's unanswered requests wait for another job.
    pub fn release(&self, job: &str) -> anyhow::Result<()> {
        self.with(|connection| {
            let transaction = connection.transaction()?;
            transaction.execute(&format!("UPDATE pending SET is_waiting = 1 WHERE {IN_JOB}"), [job])?;
            transaction.execute("DELETE FROM submitted WHERE job = ?1", [job])?;
            Ok(transaction.commit()?)
        })
    }

    pub fn remove(&self, job: &str) -> anyhow::Result<()> {
        self.execute("DELETE FROM jobs WHERE name = ?1", [job])
    }
}
