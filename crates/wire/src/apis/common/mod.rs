//! Helpers that the APIs' modules share.

pub(crate) mod history;
pub(crate) mod schema;
pub(crate) mod target;

use crate::Api;
use crate::json::{Fields, Result, refuse, unsupported};

/// Records the fields that a translation drops, and whether it may drop signed reasoning.
pub(crate) struct DroppedFields {
    pub may_drop_reasoning: bool,
    /// The target's API, if the request is from the Rust or Python library. Content in that API's format is kept.
    pub native_api: Option<Api>,
    pub fields: Vec<String>,
}

impl DroppedFields {
    pub fn add(&mut self, field: &str) {
        if !self.fields.iter().any(|known| known == field) {
            self.fields.push(field.to_owned());
        }
    }

    pub fn drop_signed_reasoning(&mut self, field: &str) -> Result<()> {
        if !self.may_drop_reasoning {
            return refuse("the history holds signed reasoning");
        }
        self.add(field);
        Ok(())
    }
}

impl Fields<'_> {
    /// Handles the fields not yet taken: reports those in `droppable` as dropped, and rejects any other unless blank.
    pub fn finish(self, droppable: &[&str], dropped: &mut DroppedFields) -> Result<()> {
        for (key, node) in self.0.iter().filter(|(_, node)| !node.is_blank() || node.raw() == "false") {
            if droppable.contains(&key.as_str()) {
                dropped.add(key);
            } else if !node.is_blank() {
                return unsupported("field", key);
            }
        }
        Ok(())
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build and replica.
pub(crate) fn stable_hash(text: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", text.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}
