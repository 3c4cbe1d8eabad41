//! The cloud whose own API a caller uses.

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
