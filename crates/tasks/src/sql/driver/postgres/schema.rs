//! The tables in Postgres. They are in a schema of their own, and match the ones in SQLite.

use super::super::{Access, Connection};
use super::Session;
use crate::Error;

const TABLES: &[&str] = &["runs", "entries", "stored", "items", "mail", "workers", "declined", "progress", "schedules"];

/// Each migration upgrades the schema by one format. Never edit a released one.
const MIGRATIONS: &[&str] = &["
    -- Every writer locks this table first.
    CREATE TABLE format (version BIGINT NOT NULL);
    INSERT INTO format VALUES (0);
    -- The free space lets a step update its run's row without touching the indexes.
    CREATE TABLE runs (
        number BIGINT PRIMARY KEY, id TEXT COLLATE \"C\" NOT NULL UNIQUE, task TEXT COLLATE \"C\" NOT NULL,
        digest TEXT NOT NULL, parent TEXT COLLATE \"C\", state TEXT COLLATE \"C\" NOT NULL, created FLOAT8 NOT NULL,
        updated FLOAT8 NOT NULL, error TEXT, pruned BIGINT NOT NULL DEFAULT 0, entries BIGINT NOT NULL DEFAULT 0,
        head TEXT NOT NULL DEFAULT '', owner BIGINT, wake FLOAT8, loss BIGINT NOT NULL DEFAULT 0
    ) WITH (fillfactor = 70);
    CREATE INDEX runs_by_state ON runs (state, number);
    CREATE INDEX runs_by_task ON runs (task, number);
    CREATE INDEX runs_by_owner ON runs (owner) WHERE owner IS NOT NULL;
    CREATE INDEX runs_by_wake ON runs (task, wake) WHERE wake IS NOT NULL;
    CREATE INDEX runs_by_parent ON runs (parent, number) WHERE parent IS NOT NULL;
    CREATE TABLE entries (
        position BIGINT GENERATED ALWAYS AS IDENTITY, run BIGINT NOT NULL, state TEXT, hash TEXT NOT NULL,
        line TEXT NOT NULL, PRIMARY KEY (run, position)
    );
    CREATE INDEX transitions ON entries (position) WHERE state IS NOT NULL;
    CREATE FUNCTION keep_entries() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF TG_OP = 'UPDATE' OR EXISTS (SELECT FROM tidegate.runs WHERE number = OLD.run AND pruned = 0) THEN
            RAISE 'the audit trail is append-only';
        END IF;
        RETURN OLD;
    END $$;
    CREATE TRIGGER entries_stay BEFORE UPDATE OR DELETE ON entries FOR EACH ROW EXECUTE FUNCTION keep_entries();
    CREATE TABLE stored (run BIGINT, sha256 TEXT, value TEXT NOT NULL, PRIMARY KEY (run, sha256));
    CREATE TABLE items (
        position BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, run BIGINT NOT NULL, step TEXT NOT NULL,
        announce FLOAT8 DEFAULT 0, tries BIGINT NOT NULL DEFAULT 0, item TEXT NOT NULL, entry BIGINT NOT NULL,
        reason TEXT NOT NULL, UNIQUE (run, step)
    );
    CREATE INDEX items_to_announce ON items (announce) WHERE announce IS NOT NULL;
    CREATE TABLE mail (position BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY, run BIGINT NOT NULL, command TEXT NOT NULL);
    CREATE INDEX mail_by_run ON mail (run);
    -- An id also names the worker's lock file, so it must differ from the ids in other databases.
    CREATE TABLE workers (
        id BIGINT PRIMARY KEY DEFAULT (random() * 9e15)::BIGINT, beat BIGINT NOT NULL DEFAULT 0, tasks TEXT NOT NULL,
        expires TIMESTAMPTZ
    );
    CREATE TABLE declined (run BIGINT, worker BIGINT, PRIMARY KEY (run, worker));
    CREATE TABLE progress (run BIGINT, through BIGINT, batch TEXT NOT NULL, PRIMARY KEY (run, through));
    CREATE TABLE schedules (name TEXT COLLATE \"C\" PRIMARY KEY, definition TEXT NOT NULL, fired FLOAT8);
    -- The whole transaction of `Journal::commit_step`. It fails as `execute_expecting_change` does.
    CREATE FUNCTION commit_step(
        worker BIGINT, new_beat BIGINT, lease_secs BIGINT, run_number BIGINT, entries_before BIGINT,
        entries_after BIGINT, new_head TEXT, written FLOAT8, hashes TEXT, lines TEXT, large_values TEXT
    ) RETURNS void LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$ BEGIN
        IF current_setting('synchronous_commit') = 'off' THEN
            SET LOCAL synchronous_commit = on;
        END IF;
        LOCK TABLE tidegate.format IN EXCLUSIVE MODE;
        UPDATE tidegate.workers SET beat = new_beat, expires = now() + lease_secs * interval '1 second' WHERE id = worker;
        IF FOUND THEN
            UPDATE tidegate.runs SET entries = entries_after, head = new_head, updated = written, loss = 0
            WHERE number = run_number AND entries = entries_before;
        END IF;
        IF NOT FOUND THEN
            RAISE division_by_zero;
        END IF;
        INSERT INTO tidegate.entries (run, hash, line) VALUES (run_number, hashes, lines);
        IF large_values != '{}' THEN
            INSERT INTO tidegate.stored SELECT run_number, key, value FROM json_each_text(large_values::json)
            ON CONFLICT DO NOTHING;
        END IF;
    END $$;
"];

/// Rewrites a statement for Postgres. Tables get their schema's name, since a connection pooler would not keep a search
/// path, and the application may have tables of the same names.
pub fn translate(sql: &str) -> String {
    let (mut words, mut previous) = (Vec::new(), "");
    for word in sql.split_whitespace() {
        let is_table = ["FROM", "INTO", "JOIN", "UPDATE"].contains(&previous)
            && TABLES.contains(&word.trim_end_matches([')', ',']));
        words.extend([if is_table { " tidegate." } else { " " }, word]);
        previous = word;
    }
    words.concat().replace('?', "$").replace("instr(", "strpos(")
}

impl Session {
    fn integer(&self, sql: &str) -> Result<i64, Error> {
        let mut found = None;
        self.query(sql, &[], &mut |row| row.integer(0).map(|value| found = value))?;
        Ok(found.unwrap_or_default())
    }

    /// The number of migrations that have been applied.
    pub(super) fn format(&self) -> Result<usize, Error> {
        let exists = "SELECT count(*) FROM pg_tables WHERE schemaname = 'tidegate' AND tablename = 'format'";
        Ok(if self.integer(exists)? == 0 { 0 } else { self.integer("SELECT version FROM tidegate.format")? as usize })
    }

    pub(super) fn migrate(&self) -> Result<(), Error> {
        let latest = MIGRATIONS.len();
        let pending = || {
            let format = self.format()?;
            MIGRATIONS.get(format..).ok_or_else(|| {
                Error::Store(format!("written by a newer Tidegate (format {format}; this one reads up to {latest})"))
            })
        };
        if pending()?.is_empty() {
            return Ok(());
        }
        // Processes that start together take turns. The lock's key is "tidegate" in ASCII.
        self.begin_with(Access::Write, "SELECT pg_advisory_xact_lock(8388346167727322213)")?;
        if self.integer("SELECT count(*) FROM pg_database WHERE datname = current_database() AND pg_encoding_to_char(encoding) IN ('UTF8', 'SQL_ASCII')")? == 0 {
            return Err(Error::Store("the database's encoding must be UTF8".into()));
        }
        // `IF NOT EXISTS` would need the right to create schemas, even if an administrator has created this one.
        if self.integer("SELECT count(*) FROM pg_namespace WHERE nspname = 'tidegate'")? == 0 {
            self.send_batch("CREATE SCHEMA tidegate".into())?;
        }
        let migrations = pending()?.concat();
        self.send_batch(format!(
            "SET LOCAL search_path = tidegate; {migrations} UPDATE format SET version = {latest}"
        ))?;
        self.commit()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_of_tables_get_the_schema() {
        let sql =
            "UPDATE runs SET entries = ?2\n WHERE instr(id, ?1) > 0 AND EXISTS (SELECT 1 FROM mail) AND runs.id = ''";
        let expected = " UPDATE tidegate.runs SET entries = $2 WHERE strpos(id, $1) > 0 \
                        AND EXISTS (SELECT 1 FROM tidegate.mail) AND runs.id = ''";
        assert_eq!(translate(sql), expected);
    }
}
