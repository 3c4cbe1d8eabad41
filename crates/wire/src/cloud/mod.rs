//! Bedrock and Vertex, which serve other vendors' APIs at their own paths and with small changes to the body.

pub mod bedrock;
mod body;
mod decoder;
pub mod vertex;

pub use decoder::{FrameDecoder, is_frame_stream};

pub use crate::endpoint::{Cloud, CloudScope};
