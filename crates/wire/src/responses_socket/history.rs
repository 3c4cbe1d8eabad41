//! The conversation so far, which a later request continues by naming its last response.

use bytes::Bytes;

#[derive(Clone, Default)]
pub struct History {
    /// The response that `items` follow, if only the provider has it.
    pub stored_parent: Option<String>,
    /// JSON values with commas between them.
    pub items: Bytes,
}

/// Joins lists of items, each of which is JSON values with commas between them.
pub(super) fn join_items<'a>(lists: impl IntoIterator<Item = &'a [u8]>) -> Vec<u8> {
    lists.into_iter().filter(|list| !list.is_empty()).collect::<Vec<_>>().join(&b',')
}
