//! Numbers a report's groups. A *group* is the series that have the same names in the report's columns.

use std::sync::Arc;

use tidegate_policy::FastHashMap;

/// A group's names are one string, so that a report with millions of rows reads each from one place in memory.
#[derive(Default)]
pub(crate) struct Groups {
    numbers: FastHashMap<(Arc<str>, [u32; 3]), u32>,
    /// The joined names, and where each but the last ends.
    names: Vec<(Arc<str>, [u32; 3])>,
    buffer: String,
}

impl Groups {
    pub fn number_of(&mut self, names: [&str; 4]) -> u32 {
        self.buffer.clear();
        let [ends @ .., _] = names.map(|name| {
            self.buffer.push_str(name);
            self.buffer.len() as u32
        });
        *self.numbers.entry((self.buffer.as_str().into(), ends)).or_insert_with_key(|key| {
            self.names.push(key.clone());
            self.names.len() as u32 - 1
        })
    }

    pub fn len(&self) -> usize {
        self.names.len()
    }

    pub fn names(&self, number: u32) -> [&str; 4] {
        let (text, ends) = &self.names[number as usize];
        let [a, b, c] = ends.map(|end| end as usize);
        [&text[..a], &text[a..b], &text[b..c], &text[c..]]
    }
}
