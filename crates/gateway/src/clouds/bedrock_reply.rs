//! Puts a reply in the form that Bedrock's clients read.

use std::io;

use futures_util::stream::try_unfold;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderValue, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Limited, StreamBody};
use tidegate_engine::{Payload, Receipt, Refusal, Reply};
use tidegate_policy::Class;
use tidegate_wire::cloud::{FrameEncoder, bedrock_error, input_tokens};
use tidegate_wire::{Api, Dialect, Operation, is_event_stream};

const MAX_COUNT_BYTES: usize = 64 << 10;

pub async fn convert(mut reply: Reply, operation: Operation) -> Reply {
    if reply.status().is_success() {
        match operation {
            Operation::Governed(api) if is_event_stream(reply.headers()) => return to_frames(reply, api),
            Operation::CountTokens(_) => reply = to_count(reply).await,
            _ => {}
        }
    }
    let (mut head, mut body) = reply.into_parts();
    if let Payload::Whole(bytes) = &mut body
        && (head.status.is_client_error() || head.status.is_server_error())
    {
        let class = Receipt::of(&head.headers).error;
        *bytes = bedrock_error(&mut head, bytes, class).unwrap_or(bytes.clone());
    }
    Response::from_parts(head, body)
}

async fn to_count(reply: Reply) -> Reply {
    let (mut head, body) = reply.into_parts();
    let Ok(body) = Limited::new(body, MAX_COUNT_BYTES).collect().await.map(|body| body.to_bytes()) else {
        let refusal = Refusal::new(Class::ServerError, "the provider's token count could not be read");
        return refusal.retry_after(1.0).reply(Dialect::Anthropic);
    };
    head.headers.remove(CONTENT_LENGTH);
    Response::from_parts(head, Payload::Whole(input_tokens(&body).unwrap_or(body)))
}

fn to_frames(reply: Reply, api: Api) -> Reply {
    let (mut head, body) = reply.into_parts();
    head.headers.remove(CONTENT_LENGTH);
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static(FrameEncoder::CONTENT_TYPE));
    head.headers.entry("x-amzn-bedrock-content-type").or_insert(HeaderValue::from_static("application/json"));
    let frames = try_unfold(Some((body, FrameEncoder::new(api))), |state| async {
        let Some((mut body, mut encoder)) = state else { return io::Result::Ok(None) };
        let (encoded, state) = match body.frame().await.transpose()? {
            Some(frame) => (encoder.push(&frame.into_data().unwrap_or_default()), Some((body, encoder))),
            None => (encoder.finish(), None),
        };
        Ok(Some((Frame::data(encoded.map_err(io::Error::other)?), state)))
    });
    Response::from_parts(head, Payload::Arriving(Box::pin(StreamBody::new(frames))))
}
