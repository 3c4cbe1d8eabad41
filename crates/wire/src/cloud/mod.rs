//! Bedrock and Vertex, which serve other vendors' APIs at their own paths and with small changes to the body.

pub mod bedrock;
mod body;
mod decoder;
pub mod vertex;

pub use decoder::{FrameDecoder, is_frame_stream};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloud {
    Bedrock,
    Vertex,
}

/// A request that the caller wrote for a cloud's own API.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CloudScope {
    pub cloud: Cloud,
    /// The region and the Google project that the request names, if any.
    pub region: Option<String>,
    pub project: Option<String>,
}
