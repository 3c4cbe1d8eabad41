//! Bedrock and Vertex, which serve other vendors' APIs at their own paths and with small changes to the body.

pub mod bedrock;
mod body;
mod decoder;
mod inbound;
pub mod vertex;

pub use decoder::{FrameDecoder, is_frame_stream};
pub use inbound::{CloudRequest, FrameEncoder, bedrock_error, input_tokens};

pub use crate::endpoint::{Cloud, CloudScope};
