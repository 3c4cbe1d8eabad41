//! Scans request bodies, and applies the two supported edits: setting the model and requesting stream usage.

mod canonical;
mod content;
mod digest;
mod edit;
mod exact;
mod history;
mod lexer;
mod media;
mod pass_through;
pub(crate) mod prefixes;
mod scan;
mod string;
mod text;
mod tool_result;

pub use canonical::canonical_request;
pub use content::reference_hash;
pub use digest::{answer_digest, prompt_digest};
pub use edit::{Edits, FlexField};
pub use exact::ExactCounter;
pub use history::History;
pub use pass_through::{BatchInput, PassThroughEstimate, scan_batch_call};
pub use scan::{Scan, ScanError, scan};
