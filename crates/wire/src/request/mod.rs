//! Reading a request's body, and the two edits that it may get.

mod content;
mod edit;
mod exact;
mod media;
mod scan;
mod text;
mod tokens;

pub use edit::Edits;
pub use exact::ExactCounter;
pub use scan::{Scan, ScanError, scan};
