//! A run whose journal cannot be read waits in the inbox until it is repaired or cancelled.

use rusqlite::{Connection, params};
use tidegate_policy::Time;

use super::journal::{self, Row};
use crate::{Choice, Command, Entry, Error, Event, Item, Outcome, Reason, Run, Signature, State};

impl Row {
    /// A run that has not ended has an error only if it could not be loaded.
    pub fn is_marked_damaged(&self) -> bool {
        self.view.error.is_some() && !self.view.state.is_final()
    }
}

/// The sender's signature, if `command` cancels or aborts the run.
pub(super) fn cancel_signature(command: &Command) -> Option<&Signature> {
    match command {
        Command::Cancel(signature) => Some(signature),
        Command::Answer(answer) if answer.choice == Choice::Abort => Some(&answer.signature),
        _ => None,
    }
}

/// Marks a run as damaged and opens an item for it, unless a cancel is queued. Its other items are hidden but kept, in
/// case it is repaired.
pub(super) fn mark_damaged(store: &Connection, row: &Row, cause: &str, now: Time) -> Result<Option<Item>, Error> {
    let mail = journal::mail(store, row.number).unwrap_or_default();
    if let Some(signature) = mail.iter().find_map(|(_, command)| cancel_signature(command)) {
        return cancel(store, row, signature, now).map(|()| None);
    }
    let (message, entries) = (format!("its journal is damaged: {cause}"), journal::head(store, row.number)?.entries);
    let update = "UPDATE runs SET owner = NULL, wake = NULL, state = ?2, error = ?3 WHERE number = ?1";
    store.execute(update, params![row.number, State::NeedsPerson, message])?;
    let item = Item::new(&row.view.id, &row.view.task, entries, Reason::Damaged, message, now);
    let item = Item { choices: vec![Choice::Retry, Choice::Abort], ..item };
    journal::set_item(store, row.number, "", Some(&item))?;
    Ok(Some(item))
}

/// Clears the damaged mark of a run whose journal can be read again.
pub(super) fn restore(store: &Connection, row: &Row, run: &Run) -> Result<(), Error> {
    let update = "UPDATE runs SET state = ?2, error = NULL, wake = iif(owner IS NULL, 0, NULL) WHERE number = ?1";
    store.execute(update, params![row.number, run.state()])?;
    journal::set_item(store, row.number, "", None)
}

/// Ends the run with nothing undone, stops its children and tells its parent.
pub(super) fn cancel(store: &Connection, row: &Row, signature: &Signature, now: Time) -> Result<(), Error> {
    let Row { number, view, .. } = row;
    let error = format!("cancelled by {}; nothing was undone, because its journal is damaged", signature.describe());
    let mut head = journal::head(store, *number)?;
    let (verdict, before) = (State::Cancelled, head.entries);
    let closing = Event::Closing { verdict, error: Some(error.clone()), signature: Some(signature.clone()) };
    let entries = [(1, closing), (2, Event::Entered { state: verdict })].map(|(count, event)| Entry {
        number: before + count,
        at: now,
        event,
        value: None,
    });
    journal::append(store, *number, &view.id, &mut head, &entries)?;
    let update = "UPDATE runs SET owner = NULL, wake = NULL, state = ?2, error = ?3 WHERE number = ?1";
    store.execute(update, params![number, verdict, error])?;
    store.execute("DELETE FROM items WHERE run = ?1", [number])?;
    store.execute("DELETE FROM mail WHERE run = ?1", [number])?;
    for child in store.prepare("SELECT id FROM runs WHERE parent = ?1")?.query_map([&view.id], |row| row.get(0))? {
        let child: String = child?;
        journal::post_if_active(store, &child, &Command::Cancel(Signature::of_parent()))?;
    }
    let Some(parent) = &view.parent else { return Ok(()) };
    let step = view.id.get(parent.len() + 1..).unwrap_or_default().into();
    journal::post_if_active(store, parent, &Command::ChildEnded { step, outcome: Outcome::Failed(error) })
}
