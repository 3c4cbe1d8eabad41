//! Stores a new answer before the caller has the end of it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderName};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tidegate_engine::{Payload, Reply, StoredResponse};
use tidegate_wire::{Api, is_event_stream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::cost::CostObserver;
use super::progress::{MAX_ANSWER_BYTES, Progress, StreamProgress, is_answer};
use super::store::{AnswerStore, Record, Slot};

/// Many clients act on a stream's finish reason, so that event waits this long for the stream's end to be stored.
const MAX_HOLD: Duration = Duration::from_millis(500);
const TOO_LARGE: &str = "an answer was too large";

pub(super) struct Recording {
    pub store: Arc<AnswerStore>,
    pub slot: Arc<Slot>,
    pub api: Api,
    pub observer: Arc<CostObserver>,
}

/// Leaves out what was true only when the reply was sent, and cookies.
fn lasting_headers(headers: &HeaderMap) -> HeaderMap {
    let is_passing = |name: &HeaderName| {
        let tidegate_name = name.as_str().strip_prefix("x-tidegate-");
        matches!(tidegate_name, Some("attempts" | "queued-ms" | "tried" | "warning"))
            || matches!(name.as_str(), "date" | "set-cookie")
            || name.as_str().contains("ratelimit")
    };
    headers.iter().filter(|(name, _)| !is_passing(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

impl Recording {
    pub async fn record(self, reply: Reply) -> Reply {
        if !reply.status().is_success() {
            return reply;
        }
        let (head, body) = reply.into_parts();
        if let Payload::Whole(bytes) = &body {
            self.save_if_answer(&head, bytes).await;
            return Reply::from_parts(head, body);
        }
        let (sender, mut receiver) = mpsc::channel(1);
        tokio::spawn(self.relay(head.clone(), body, sender));
        let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        Reply::from_parts(head, Payload::Arriving(Box::pin(StreamBody::new(frames))))
    }

    async fn save_if_answer(&self, head: &Parts, body: &[u8]) {
        match is_answer(self.api, head, body) {
            Ok(true) => self.count(self.save(head, body).await),
            Ok(false) => {}
            Err(why) => self.count(Err(io::Error::other(why))),
        }
    }

    async fn save(&self, head: &Parts, body: &[u8]) -> io::Result<()> {
        if body.len() > MAX_ANSWER_BYTES {
            return Err(io::Error::other(TOO_LARGE));
        }
        let response = StoredResponse::new(head.status, &lasting_headers(&head.headers), body.into());
        self.store.put(&self.slot, Record { response, cost: self.observer.cost() }).await
    }

    fn count(&self, saved: io::Result<()>) {
        let mut report = self.store.report.lock();
        *if saved.is_ok() { &mut report.stored } else { &mut report.not_stored } += 1;
        report.store_error = saved.err().map(|error| error.to_string()).or(report.store_error.take());
    }

    /// Passes a body on as it arrives, except for the bytes that complete the answer.
    async fn relay(self, head: Parts, mut body: Payload, sender: mpsc::Sender<io::Result<Frame<Bytes>>>) {
        let mut stream = is_event_stream(&head.headers).then(|| StreamProgress::new(self.api));
        let (mut received, mut sent, mut progress, mut hold_until) = (Vec::new(), 0, Progress::Partial, None);
        let (mut on_disk, mut error) = (None, None);
        let send = async |bytes: &[u8]| {
            if !bytes.is_empty() {
                let _ = sender.send(Ok(Frame::data(Bytes::copy_from_slice(bytes)))).await;
            }
        };
        while received.len() <= MAX_ANSWER_BYTES && !matches!(progress, Progress::Ended | Progress::Failed) {
            let is_complete = progress == Progress::Complete;
            let release_at = is_complete.then(|| *hold_until.get_or_insert_with(|| Instant::now() + MAX_HOLD));
            let release_at = release_at.filter(|time| Instant::now() < *time);
            if release_at.is_none() {
                send(&received[std::mem::replace(&mut sent, received.len())..]).await;
            }
            let frame = tokio::select! {
                biased;
                frame = body.frame(), if is_complete || !sender.is_closed() => frame,
                () = async { sleep_until(release_at.unwrap_or_else(Instant::now)).await }, if release_at.is_some() => {
                    continue;
                }
                // Dropping the body cancels the call. A complete answer is read to its end, since it has been paid for.
                () = sender.closed(), if !is_complete => return,
            };
            match frame.map(|frame| frame.map(|frame| frame.into_data().unwrap_or_default())) {
                Some(Ok(bytes)) => {
                    received.extend_from_slice(&bytes);
                    progress = match &mut stream {
                        Some(stream) => stream.push(&bytes),
                        // The engine sends a plain answer in one piece, after any keep-alives.
                        None if bytes.trim_ascii().is_empty() => Progress::Partial,
                        None => Progress::Ended,
                    };
                }
                Some(Err(cause)) => (error, progress) = (Some(cause), Progress::Failed),
                None if stream.as_mut().is_some_and(|stream| stream.ends_as_answer(b"")) => progress = Progress::Ended,
                None => progress = Progress::Failed,
            }
        }
        match progress {
            Progress::Failed => {}
            Progress::Ended if stream.is_none() => self.save_if_answer(&head, &received).await,
            _ => {
                let (cost, saved) = (self.observer.cost(), self.save(&head, &received).await);
                on_disk = saved.is_ok().then_some((cost, received.len()));
                self.count(saved);
            }
        }
        send(&received[sent..]).await;
        if let Some(error) = error {
            let _ = sender.send(Err(error)).await;
        }
        while let Some(frame) = tokio::select! { biased; () = sender.closed() => None, frame = body.frame() => frame } {
            if let Some(bytes) = frame.as_ref().ok().and_then(Frame::data_ref).filter(|_| on_disk.is_some()) {
                received.extend_from_slice(bytes);
            }
            let _ = sender.send(frame).await;
        }
        drop(body);
        // After its last event, a stream may still send a marker, and it is charged only when it closes.
        if on_disk.is_some_and(|saved| saved != (self.observer.cost(), received.len())) {
            let _ = self.save(&head, &received).await;
        }
    }
}
