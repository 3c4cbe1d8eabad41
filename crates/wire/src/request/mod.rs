//! Scans request bodies, and applies the two supported edits: setting the model and requesting stream usage.

mod canonical;
mod content;
mod digest;
mod edit;
mod exact;
mod history;
mod media;
mod pass_through;
pub(crate) mod prefixes;
mod scan;
mod scan_cache;
mod text;
mod tool_result;
mod totals;

pub use canonical::canonical_request;
pub use digest::{answer_digest, prompt_digest, prompt_outline};
pub use edit::{Edits, FlexField};
pub use exact::ExactCounter;
pub use history::History;
pub use pass_through::{BatchInput, PassThroughEstimate, scan_batch_call};
pub use scan::{Scan, ScanError, scan, scan_with_cache};
pub use scan_cache::ScanCache;
pub use totals::reference_hash;
