//! What the user should know about an import.

use std::cell::RefCell;

use indexmap::{IndexMap, IndexSet};

use crate::text::sanitize;

const WIDTH: usize = 116;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Heading {
    ToDo,
    ModelLeftOut,
    LeftOut,
    Changed,
}

const HEADINGS: [(Heading, &str); 4] = [
    (Heading::ToDo, "Before you start Tidegate"),
    (Heading::ModelLeftOut, "Models that were not carried over"),
    (Heading::LeftOut, "Settings that were not carried over"),
    (Heading::Changed, "Carried over with a difference"),
];

struct Note {
    heading: Heading,
    /// A setting's or model's name. Empty if the text stands alone.
    subject: String,
    /// The model that has the setting.
    model: Option<String>,
    text: String,
}

#[derive(Default)]
pub struct Notes(RefCell<Vec<Note>>);

impl Notes {
    pub fn add(&self, heading: Heading, subject: &str, text: impl Into<String>) {
        self.add_for(None, heading, subject, text);
    }

    pub fn add_for(&self, model: Option<&str>, heading: Heading, subject: &str, text: impl Into<String>) {
        let (subject, model) = (subject.into(), model.map(Into::into));
        self.0.borrow_mut().push(Note { heading, subject, model, text: text.into() });
    }

    /// Runs `step`, and keeps its notes only if it succeeds.
    pub fn attempt<T, E>(&self, step: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        let before = self.0.borrow().len();
        step().inspect_err(|_| self.0.borrow_mut().truncate(before))
    }

    /// A list under each heading, in which notes with the same text share an item.
    pub fn to_text(&self) -> String {
        let notes = self.0.borrow();
        let options = textwrap::Options::new(WIDTH).initial_indent("- ").subsequent_indent("  ").break_words(false);
        let options = options.word_splitter(textwrap::WordSplitter::NoHyphenation);
        let mut output = String::new();
        for (heading, title) in HEADINGS {
            let mut items: IndexMap<&str, IndexMap<&str, IndexSet<&str>>> = IndexMap::new();
            for note in notes.iter().filter(|note| note.heading == heading) {
                items.entry(&note.text).or_default().entry(&note.subject).or_default().extend(note.model.as_deref());
            }
            if !items.is_empty() {
                output += &format!("\n{title}:\n");
            }
            for (text, subjects) in items {
                let subjects = subjects.into_iter().map(with_models).collect::<Vec<_>>().join(", ");
                let item = if subjects.is_empty() { text.into() } else { format!("{subjects}: {text}.") };
                output += &(textwrap::fill(&sanitize(&item), &options) + "\n");
            }
        }
        output
    }
}

fn with_models((subject, models): (&str, IndexSet<&str>)) -> String {
    if models.is_empty() { subject.into() } else { format!("{subject} (of {})", Vec::from_iter(models).join(", ")) }
}
