//! Rough token estimates for inline media. Reported usage corrects them.

use crate::Dialect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Media {
    Image,
    Audio,
    Video,
    Pdf,
    Text,
}

impl Media {
    pub fn from_mime(mime: &[u8]) -> Option<Media> {
        let kinds: [(&[u8], Media); 5] = [
            (b"image", Media::Image),
            (b"audio", Media::Audio),
            (b"video", Media::Video),
            (b"application", Media::Pdf),
            (b"text", Media::Text),
        ];
        kinds.into_iter().find(|(prefix, _)| mime.starts_with(prefix)).map(|(_, media)| media)
    }

    /// Tokens for media that takes `base64_bytes` when encoded.
    pub fn tokens(self, base64_bytes: usize, dialect: Dialect) -> f64 {
        let bytes = base64_bytes as f64 * 0.75;
        match (self, dialect) {
            // Providers scale large images down, so the cost has a maximum.
            (Media::Image, Dialect::Anthropic) => (bytes / 60.0).clamp(100.0, 1600.0),
            (Media::Image, _) => (bytes / 60.0).clamp(250.0, 1100.0),
            // A second of audio is about 24 KB and 32 tokens.
            (Media::Audio, _) => (bytes / 750.0).max(32.0),
            // A second of video is about 300 KB and 300 tokens.
            (Media::Video, _) => (bytes / 1000.0).max(300.0),
            // About 100 KB a page. Gemini bills each page as an image. Other vendors also bill the text.
            (Media::Pdf, Dialect::Gemini) => (bytes / 100_000.0).ceil() * 560.0,
            (Media::Pdf, _) => (bytes / 100_000.0).ceil() * 1500.0,
            (Media::Text, _) => bytes / 4.0,
        }
    }
}

/// Whether a string looks like base64 rather than text.
pub(super) fn is_base64(text: &[u8]) -> bool {
    let is_base64_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_=\\".contains(byte);
    text.len() >= 64 && text.iter().take(256).all(is_base64_byte)
}
