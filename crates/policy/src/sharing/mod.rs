//! How replicas share state through a store.
//!
//! The store keeps a [`Row`] for each pool, account, breaker, budget and so on. A replica *renews* the rows that it
//! uses: it sends a [`Report`] that restates its own part, and gets a [`View`] with the sums of all parts. The store
//! only adds and compares. What the numbers mean is known only to the code that reports them.
//!
//! A replica also reports a *lease*: a fraction of a limit that the others leave free. A call that fits the lease is sent
//! at once. Any other waits for a renewal, and is sent only if the view shows that no other replica took its room.

mod counts;
mod exchange;
mod link;
mod links;
mod milestones;
mod protocol;
mod row;
mod row_id;

pub use counts::Counts;
pub(crate) use exchange::{Incoming, Outgoing};
pub(crate) use links::{Links, Urgency};
pub(crate) use milestones::passes_milestone;
pub use protocol::{MAX_EVENTS, Part, Report, Stamp, View};
pub use row::Row;
pub use row_id::{Index, RowId};
