//! A run's progress: the values that its steps emit, numbered from 1. It is stored apart from the journal.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use crate::{Error, Json, Name, State};

const MAX_EMITTED_BYTES: usize = 256 << 10;
/// A stored batch ends with the value that takes it past this size.
const BATCH_BYTES: usize = 128 << 10;

/// A value with its step and attempt, as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Emitted(Name, u32, Json);

impl Emitted {
    pub(crate) fn new(step: Name, attempt: u32, value: Json) -> Result<Emitted, Error> {
        match value.as_str().len() {
            ..=MAX_EMITTED_BYTES => Ok(Emitted(step, attempt, value)),
            _ => Err(Error::invalid("value", format!("must have at most {} KB of JSON", MAX_EMITTED_BYTES >> 10))),
        }
    }
}

pub(crate) fn batches(emitted: &[Emitted]) -> impl Iterator<Item = &[Emitted]> {
    let mut rest = emitted;
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let last = rest.iter().position(|Emitted(step, _, value)| {
            bytes += step.len() + value.as_str().len() + 8;
            bytes > BATCH_BYTES
        });
        rest.split_off(..last.map_or(rest.len(), |last| last + 1)).filter(|batch| !batch.is_empty())
    })
}

/// A value that a step has emitted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Its number in the run, from 1.
    pub number: u64,
    /// The step's name.
    pub step: Name,
    /// The step's attempt. A step that runs again emits its values again.
    pub attempt: u32,
    /// The value.
    pub value: Json,
}

/// How far a reader has got.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ProgressCursor {
    pub(crate) after: u64,
    /// On Temporal, the index of the next batch, once it is known.
    pub(crate) batch: Option<u64>,
}

impl ProgressCursor {
    pub fn after(number: u64) -> ProgressCursor {
        ProgressCursor { after: number, batch: None }
    }
}

#[derive(Debug, Serialize)]
pub struct ProgressPage {
    pub values: Vec<Progress>,
    /// The run's final state, if it has ended and this is the last page.
    pub ended: Option<State>,
    pub(crate) next: ProgressCursor,
}

impl ProgressPage {
    pub(crate) fn new(cursor: ProgressCursor) -> ProgressPage {
        ProgressPage { values: Vec::new(), ended: None, next: cursor }
    }

    /// Where the next page starts, unless this is the last.
    pub fn next_cursor(&self) -> Option<ProgressCursor> {
        self.ended.is_none().then_some(self.next)
    }

    /// Adds the values that the reader has not seen. `through` is the number of the batch's last value.
    pub(crate) fn add_batch(&mut self, batch: Vec<Emitted>, through: u64) {
        let numbered = ((through + 1).saturating_sub(batch.len() as u64)..).zip(batch);
        let unseen = numbered.filter(|(number, _)| *number > self.next.after);
        self.values.extend(unseen.map(|(number, Emitted(step, attempt, value))| Progress {
            number,
            step,
            attempt,
            value,
        }));
        self.next.after = self.next.after.max(through);
    }

    /// The page as server-sent events. An empty page is a comment, which keeps the connection open.
    pub fn to_sse(&self) -> String {
        let mut text = String::new();
        for progress in &self.values {
            let data = serde_json::to_string(progress).expect("progress always serialises");
            let _ = write!(text, "id: {}\ndata: {data}\n\n", progress.number);
        }
        if let Some(state) = self.ended {
            let _ = write!(text, "event: end\ndata: {{\"state\":\"{state}\"}}\n\n");
        }
        if text.is_empty() { ":\n\n".into() } else { text }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_resumes_anywhere_gets_each_later_value_once() {
        let mut random = fastrand::Rng::with_seed(1);
        let value = |index: u64| Json::of(&(index, "x".repeat(random.usize(..60_000)))).unwrap();
        let emitted: Vec<_> = (1..=40).map(value).map(|value| Emitted::new("step".into(), 1, value).unwrap()).collect();
        assert!(batches(&emitted).count() > 5);
        for after in 0..=41 {
            let (mut page, mut through) = (ProgressPage::new(ProgressCursor::after(after)), 0);
            for batch in batches(&emitted) {
                through += batch.len() as u64;
                page.add_batch(batch.to_vec(), through);
            }
            let read = page.values.iter().map(|each| (each.number, each.value.read::<(u64, String)>().unwrap().0));
            assert_eq!(read.collect::<Vec<_>>(), (after + 1..=40).map(|number| (number, number)).collect::<Vec<_>>());
        }
    }
}
