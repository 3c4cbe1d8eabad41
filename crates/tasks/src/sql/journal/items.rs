//! Open inbox items. An item that is about a whole run, parked or damaged, has an empty step name.

use super::{Journal, Value, values};
use crate::view::DEFAULT_PAGE_SIZE;
use crate::{Error, Inbox, Item, ItemFilter};

impl Journal<'_> {
    /// Replaces the step's open item. `None` closes it.
    pub(super) fn set_item(&self, run_number: i64, step: &str, item: Option<&Item>) -> Result<(), Error> {
        self.execute("DELETE FROM items WHERE run = ?1 AND step = ?2", values![run_number, step])?;
        let Some(item) = item else { return Ok(()) };
        let insert = "INSERT INTO items (run, step, item, entry, reason) VALUES (?1, ?2, ?3, ?4, ?5)";
        let json = serde_json::to_string(item)?;
        self.execute(insert, values![run_number, step, json, item.entry, item.reason.to_string()])
    }

    fn select_items(&self, clauses: &str, values: &[Value]) -> Result<Vec<Item>, Error> {
        let items = self.all::<String>(&format!("SELECT item FROM items {clauses}"), values)?;
        items.iter().map(|item| Ok(serde_json::from_str(item)?)).collect()
    }

    pub fn items(&self, run_number: i64) -> Result<Vec<Item>, Error> {
        self.select_items("WHERE run = ?1 ORDER BY position", values![run_number])
    }

    pub fn whole_run_items(&self, run_number: i64) -> Result<Vec<Item>, Error> {
        self.select_items("WHERE run = ?1 AND step = ''", values![run_number])
    }

    /// A page of the inbox, without the items in `decided`. Those are given as a run's number and the item's entry.
    pub fn inbox(&self, filter: &ItemFilter, decided: &[(i64, u64)]) -> Result<Inbox, Error> {
        let matching = format!(
            "CROSS JOIN runs WHERE number = run AND (error IS NULL OR step = '') AND (?1 IS NULL OR task = ?1)
             AND (?2 IS NULL OR instr(id, ?2) > 0) AND (?3 IS NULL OR reason = ?3) AND run || ':' || entry NOT IN {}",
            self.strings_in("?4")
        );
        let decided: Vec<String> = decided.iter().map(|(run, entry)| format!("{run}:{entry}")).collect();
        let values = values![
            filter.task.as_ref(),
            filter.search.as_deref(),
            filter.reason.map(|reason| reason.to_string()),
            serde_json::to_string(&decided)?,
            filter.limit.unwrap_or(DEFAULT_PAGE_SIZE),
            filter.offset,
        ];
        let count: i64 = self.one(&format!("SELECT count(*) FROM items {matching}"), &values[..4])?;
        let items = self.select_items(&format!("{matching} ORDER BY position LIMIT ?5 OFFSET ?6"), values)?;
        Ok(Inbox { count: count as u32, items })
    }
}
