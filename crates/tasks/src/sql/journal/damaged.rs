//! A run whose journal cannot be read waits in the inbox until it is repaired or cancelled.

use tidegate_policy::Time;

use super::{Journal, Notice, Row, values};
use crate::{Attribution, Choice, Command, Entry, Error, Event, Item, Outcome, Reason, Run, State};

impl Journal<'_> {
    /// If a cancel is queued, cancels the run. Otherwise marks it as damaged and opens an inbox item for it.
    /// The run's other items are hidden but kept, in case the run is repaired.
    pub fn mark_damaged(&self, row: &Row, cause: &str, now: Time) -> Result<Option<Item>, Error> {
        let mail = self.mail(row.number).unwrap_or_default();
        if let Some(attribution) = mail.iter().find_map(|(_, command)| command.cancel_attribution()) {
            return self.cancel_damaged(row, attribution, now).map(|()| None);
        }
        let (message, entries) = (format!("its journal is damaged: {cause}"), self.head(row.number)?.entries);
        let update = "UPDATE runs SET owner = NULL, wake = NULL, state = ?2, error = ?3 WHERE number = ?1";
        self.execute(update, values![row.number, State::NeedsPerson, &*message])?;
        let item = Item::new(&row.view.id, &row.view.task, entries, Reason::Damaged, message, now);
        let item = Item { choices: vec![Choice::Retry, Choice::Abort], ..item };
        self.set_item(row.number, "", Some(&item))?;
        Ok(Some(item))
    }

    pub fn clear_damaged_mark(&self, row: &Row, run: &Run) -> Result<(), Error> {
        let update = "UPDATE runs SET state = ?2, error = NULL, wake = CASE WHEN owner IS NULL THEN 0 END
                      WHERE number = ?1";
        self.execute(update, values![row.number, run.state()])?;
        self.0.notify(Notice::Work);
        self.set_item(row.number, "", None)
    }

    /// Ends the run with nothing undone, stops its children and tells its parent.
    pub fn cancel_damaged(&self, row: &Row, attribution: &Attribution, now: Time) -> Result<(), Error> {
        let Row { number, view, .. } = row;
        let error =
            format!("cancelled by {}; nothing was undone, because its journal is damaged", attribution.describe());
        let mut head = self.head(*number)?;
        let (verdict, before) = (State::Cancelled, head.entries);
        let closing = Event::Closing { verdict, error: Some(error.clone()), attribution: Some(attribution.clone()) };
        let entry = |offset, event| Entry { number: before + offset, at: now, event, value: None };
        let entries = [entry(1, closing), entry(2, Event::Entered { state: verdict })];
        self.append(*number, &view.id, &mut head, &entries)?;
        let update = "UPDATE runs SET owner = NULL, wake = NULL, state = ?2, error = ?3 WHERE number = ?1";
        self.execute(update, values![*number, verdict, &*error])?;
        self.execute("DELETE FROM items WHERE run = ?1", values![*number])?;
        self.execute("DELETE FROM mail WHERE run = ?1", values![*number])?;
        for child in self.all::<String>("SELECT id FROM runs WHERE parent = ?1", values![&view.id])? {
            self.post_if_active(&child, &Command::Cancel(Attribution::of_parent()))?;
        }
        let Some(parent) = &view.parent else { return Ok(()) };
        let step = view.id.get(parent.len() + 1..).unwrap_or_default().into();
        self.post_if_active(parent, &Command::ChildEnded { step, outcome: Outcome::Failed(error) })
    }
}
