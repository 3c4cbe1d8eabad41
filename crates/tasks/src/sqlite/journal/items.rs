//! Open inbox items. An item that is about a whole run, parked or damaged, has an empty step name.

use rusqlite::{Params, params};

use super::Journal;
use crate::view::DEFAULT_PAGE_SIZE;
use crate::{Error, Inbox, Item, ItemFilter};

impl Journal<'_> {
    /// Replaces the step's open item. `None` closes it.
    pub(super) fn set_item(&self, run_number: i64, step: &str, item: Option<&Item>) -> Result<(), Error> {
        self.execute_cached("DELETE FROM items WHERE run = ?1 AND step = ?2", params![run_number, step])?;
        let Some(item) = item else { return Ok(()) };
        let insert = "INSERT INTO items (run, step, item) VALUES (?1, ?2, ?3)";
        self.execute_cached(insert, params![run_number, step, serde_json::to_string(item)?])
    }

    fn select_items(&self, clauses: &str, values: impl Params) -> Result<Vec<Item>, Error> {
        let mut select = self.0.prepare_cached(&format!("SELECT item FROM items {clauses}"))?;
        select.query_and_then(values, |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
    }

    pub fn items(&self, run_number: i64) -> Result<Vec<Item>, Error> {
        self.select_items("WHERE run = ?1 ORDER BY position", [run_number])
    }

    pub fn whole_run_items(&self, run_number: i64) -> Result<Vec<Item>, Error> {
        self.select_items("WHERE run = ?1 AND step = ''", [run_number])
    }

    /// A page of the inbox, without the items in `decided`. Those are given as a run's number and the item's entry.
    pub fn inbox(&self, filter: &ItemFilter, decided: &[(i64, u64)]) -> Result<Inbox, Error> {
        const MATCHING: &str = "CROSS JOIN runs ON number = run
            WHERE (error IS NULL OR step = '') AND (?1 IS NULL OR task = ?1) AND (?2 IS NULL OR instr(id, ?2))
            AND (?3 IS NULL OR item ->> 'reason' = ?3)
            AND (?4 = '[]' OR (run, item ->> 'entry') NOT IN (SELECT value ->> 0, value ->> 1 FROM json_each(?4)))";
        let (reason, decided) = (filter.reason.map(|reason| reason.to_string()), serde_json::to_string(decided)?);
        let (task, search, limit) = (&filter.task, &filter.search, filter.limit.unwrap_or(DEFAULT_PAGE_SIZE));
        let mut count = self.0.prepare_cached(&format!("SELECT count(*) FROM items {MATCHING}"))?;
        let page = format!("{MATCHING} ORDER BY position LIMIT ?5 OFFSET ?6");
        Ok(Inbox {
            count: count.query_row((task, search, &reason, &decided), |row| row.get(0))?,
            items: self.select_items(&page, (task, search, &reason, &decided, limit, filter.offset))?,
        })
    }
}
