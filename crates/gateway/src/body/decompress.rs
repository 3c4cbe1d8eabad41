//! Decompresses bodies: gzip, deflate and zstd.

use std::io::{self, Read};

use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderValue, StatusCode};
use tidegate_engine::Refusal;
use tidegate_policy::Class;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
    Zstd,
}

impl Encoding {
    pub fn from_header(header: Option<HeaderValue>) -> Result<Option<Encoding>, Refusal> {
        match header.map(|name| name.as_bytes().to_ascii_lowercase()).as_deref() {
            None | Some(b"identity") => Ok(None),
            Some(b"gzip") => Ok(Some(Encoding::Gzip)),
            Some(b"deflate") => Ok(Some(Encoding::Deflate)),
            Some(b"zstd") => Ok(Some(Encoding::Zstd)),
            Some(_) => Err(Refusal::new(Class::InvalidRequest, "Content-Encoding must be gzip, deflate or zstd")
                .with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE)),
        }
    }

    /// Returns `None` if the decompressed body is longer than `limit` bytes. Blocks the thread.
    pub fn decode(self, bytes: &[u8], limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut decoder: Box<dyn Read> = match self {
            Encoding::Gzip => Box::new(MultiGzDecoder::new(bytes)),
            Encoding::Deflate => Box::new(ZlibDecoder::new(bytes)),
            Encoding::Zstd => Box::new(zstd::Decoder::new(bytes)?),
        };
        let mut decoded = Vec::new();
        decoder.by_ref().take(limit as u64).read_to_end(&mut decoded)?;
        if decoder.read(&mut [0])? > 0 {
            return Ok(None);
        }
        decoded.shrink_to_fit();
        Ok(Some(decoded))
    }
}
