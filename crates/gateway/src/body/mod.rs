//! Reads a request body. Enforces the size limit before and after decompression, and the memory cap for all bodies.

mod decompress;
mod upload_rate;

use std::time::Duration;

use bytes::Bytes;
pub use decompress::Encoding;
use http::Request;
use http::header::{CONTENT_ENCODING, EXPECT};
use http::request::Parts;
use http_body::Body;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tidegate_engine::config::size_text;
use tidegate_engine::{BodyReservation, Engine, Refusal};
use tidegate_policy::Class;
use tokio::time::{Instant, timeout, timeout_at};
use upload_rate::{RateVerdict, UploadRate};

/// Until this much of a body has arrived, memory is reserved only for the bytes received, not for its declared length.
const FULL_RESERVATION_AFTER_BYTES: usize = 64 << 10;
/// How long the rest of a refused body is read and discarded. Without this, a client that is still uploading would
/// never read the error reply.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(20);
/// Discarding stops early if no data arrives for this long.
const DISCARD_IDLE_TIMEOUT: Duration = Duration::from_secs(2);

pub fn too_large(max_bytes: usize) -> Refusal {
    let message = format!("the request body is over the limit of {}, which `max_body` sets", size_text(max_bytes));
    Refusal::new(Class::TooLarge, message)
}

fn invalid_body(problem: &str) -> Refusal {
    Refusal::new(Class::InvalidRequest, format!("the request body {problem}"))
}

pub fn discard(mut body: Incoming) {
    if !body.is_end_stream() {
        let drain = async move { while let Ok(Some(Ok(_))) = timeout(DISCARD_IDLE_TIMEOUT, body.frame()).await {} };
        tokio::spawn(timeout(DISCARD_TIMEOUT, drain));
    }
}

struct Reader<'a> {
    engine: &'a Engine,
    head: &'a mut Parts,
    reservation: BodyReservation,
    max_bytes: usize,
}

pub async fn read(engine: &Engine, request: Request<Incoming>, max_bytes: usize) -> Result<Request<Bytes>, Refusal> {
    let (mut head, mut body) = request.into_parts();
    let encoding = match Encoding::from_header(head.headers.remove(CONTENT_ENCODING)) {
        Ok(encoding) if body.size_hint().lower() <= max_bytes as u64 => encoding,
        refused => {
            // A client that sent `Expect` has not sent its body yet, and reading would trigger `100 Continue`.
            if !head.headers.contains_key(EXPECT) {
                discard(body);
            }
            return Err(refused.err().unwrap_or_else(|| too_large(max_bytes)));
        }
    };
    let mut reader = Reader { engine, head: &mut head, reservation: engine.memory().reservation(), max_bytes };
    let collected = reader.collect(&mut body, encoding.is_some()).await;
    discard(body);
    let bytes = match encoding {
        None => reader.reservation.attach(collected?),
        Some(encoding) => Box::pin(reader.decompress(encoding, collected?)).await?,
    };
    Ok(Request::from_parts(head, bytes))
}

impl Reader<'_> {
    /// Returns the time spent waiting for memory.
    async fn reserve(&mut self, bytes: usize) -> Result<Duration, Refusal> {
        self.engine.reserve_body(&mut self.reservation, bytes, self.head).await
    }

    /// How much memory to reserve. A large body reserves all that it may need at once, which prevents a deadlock in
    /// which several bodies each hold a part and wait for more.
    fn bytes_to_reserve(&self, declared: Option<usize>, received: usize, is_compressed: bool) -> usize {
        let max_small = self.engine.memory().max_small_bytes();
        match declared {
            _ if received < FULL_RESERVATION_AFTER_BYTES => received,
            Some(length) if is_compressed && length > max_small => length + self.max_bytes,
            Some(length) => length,
            None if received > max_small => self.max_bytes,
            None => received,
        }
    }

    async fn collect(&mut self, body: &mut Incoming, is_compressed: bool) -> Result<Bytes, Refusal> {
        let declared = body.size_hint().exact().map(|length| length as usize);
        let (mut buffer, mut rate, mut is_slow) = (Vec::new(), UploadRate::new(Instant::now()), false);
        loop {
            match timeout_at(rate.next_check(), body.frame()).await {
                Ok(None) => break,
                Ok(Some(frame)) => {
                    let Ok(data) = frame.map_err(|_| invalid_body("was cut short"))?.into_data() else { continue };
                    let received = buffer.len() + data.len();
                    if received > self.max_bytes {
                        return Err(too_large(self.max_bytes));
                    }
                    if received > self.reservation.bytes() {
                        let needed = self.bytes_to_reserve(declared, received, is_compressed);
                        let allowed = if is_slow { needed.min(received + received / 4) } else { needed };
                        rate.exclude_wait(self.reserve(allowed).await?);
                    }
                    if buffer.is_empty() && body.is_end_stream() {
                        return Ok(data);
                    }
                    buffer.reserve(declared.map_or(0, |length| length.min(self.reservation.bytes()) - buffer.len()));
                    buffer.extend_from_slice(&data);
                }
                Err(_) if self.engine.is_shutting_down() => return Err(Refusal::shutting_down()),
                Err(_) => {}
            }
            let memory = self.engine.memory();
            match rate.check(Instant::now(), buffer.len(), self.reservation.bytes(), memory.has_waiters()) {
                RateVerdict::Acceptable => {}
                RateVerdict::ReleaseUnfilled => {
                    buffer.shrink_to_fit();
                    self.reservation.resize(buffer.len());
                    is_slow = true;
                }
                RateVerdict::BlocksOthers => return Err(memory.refusal("this one came too slowly while others waited")),
                RateVerdict::TooSlow => return Err(invalid_body("stopped arriving, or came too slowly")),
            }
        }
        buffer.shrink_to_fit();
        Ok(buffer.into())
    }

    /// Decompresses the body. The first try reserves only enough memory for a small body, so that small bodies do not
    /// queue behind large ones. If the result does not fit, the second try reserves `max_bytes`.
    async fn decompress(mut self, encoding: Encoding, compressed: Bytes) -> Result<Bytes, Refusal> {
        let (length, max_bytes) = (compressed.len(), self.max_bytes);
        let small_limit = self.engine.memory().max_small_bytes().checked_sub(length).filter(|limit| *limit < max_bytes);
        for limit in small_limit.into_iter().chain([max_bytes]) {
            self.reserve(length + limit).await?;
            // The blocking thread keeps running if the caller disconnects, so it has to own the reservation.
            let (compressed, reservation) = (compressed.clone(), self.reservation);
            let job = tokio::task::spawn_blocking(move || (encoding.decode(&compressed, limit), reservation));
            let decoded;
            (decoded, self.reservation) =
                job.await.map_err(|error| Refusal::new(Class::ServerError, error.to_string()))?;
            match decoded.map_err(|error| invalid_body(&format!("does not decompress: {error}")))? {
                Some(bytes) => return Ok(self.reservation.attach(bytes.into())),
                None => self.reservation.resize(length),
            }
        }
        Err(too_large(max_bytes))
    }
}
