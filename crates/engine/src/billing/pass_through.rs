//! Bills a request that can cost money and is not queued: an image, audio, a batch, a session or a WebSocket.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};
use tidegate_policy::{Amount, BudgetRequest, Charge, Tier, Usage};
use tidegate_wire::{Event as SseEvent, Framer, PassThroughEstimate, Product, ReplySummary};

use super::batch::BatchQuote;
use super::claim::lift_usd_limits_if_free;
use super::job::{JobKind, NewJob};
use super::{Biller, Billing, SocketMeter};
use crate::Payload;
use crate::caller::Caller;
use crate::limiter::{AdmissionError, BudgetHold};
use crate::route::Target;
use crate::tracker::CallTracker;

/// The least that any request needs from a budget, so that a spent budget refuses even one of unknown size.
pub(super) const MIN_HOLD: Amount = Amount { tokens: 1.0, usd: 1e-6 };
/// A longer stream event is passed on without being read for usage.
const MAX_EVENT_BYTES: usize = 64 << 20;
/// US dollars per second, for a model whose price is unknown.
const DEFAULT_VIDEO_USD_PER_SEC: f64 = 0.5;
const DEFAULT_AUDIO_USD_PER_SEC: f64 = 0.0002;

/// Dropping it settles the request: at the reported usage, or else at the expected cost.
pub(crate) struct PassThroughBill {
    biller: Biller,
    product: Product,
    /// `None` once the bill is settled.
    hold: Option<BudgetHold>,
    expected: Option<Charge>,
    job: Option<NewJob>,
    /// The id, model and usage read from the reply so far.
    summary: ReplySummary,
}

/// The id in a path to a hosted session (a session of an agent that the vendor runs).
fn session_in(path: &str) -> Option<String> {
    Some(path.rsplit_once("/sessions/")?.1.split('/').next()?.to_owned())
}

impl PassThroughBill {
    /// Waits until the budgets have room for the request. `body` is `Err` with its size if it is too long to be read.
    pub async fn open(
        billing: &Arc<Billing>,
        product: Product,
        target: &Target<'_>,
        caller: &Caller,
        body: Result<&Bytes, u64>,
        tracker: CallTracker,
    ) -> Result<PassThroughBill, AdmissionError> {
        let PassThroughEstimate { model, usage, only_interrupts_session } =
            body.map(|body| PassThroughEstimate::of(product, body)).unwrap_or_default();
        let query_model =
            target.uri.query().and_then(|query| query.split('&').find_map(|pair| pair.strip_prefix("model=")));
        let target_model = Some(&*target.model).filter(|model| !model.is_empty());
        let mut model = target_model.or(model.as_deref()).or(query_model).map(str::to_owned);
        let price = billing.settings.price_of(target.provider, model.as_deref().unwrap_or_default());
        let mut biller = Biller::new(billing, target, price, caller, tracker);
        let mut expected = None;
        if product == Product::Batch {
            let quote = BatchQuote::estimate(&biller, target, body).await;
            let one_call = Usage { output: price.max_output_or_default(), tier: Tier::Batch, ..Usage::default() };
            model = model.or(quote.model);
            expected = Some(quote.worst_case.unwrap_or_else(|| biller.guess(one_call)));
        }
        if let Some(model) = &model {
            biller.set_model(model);
            billing.check_price(caller, &biller.target, &biller.price).map_err(AdmissionError::Refused)?;
        }
        if biller.price.is_unknown && !biller.price.price.is_free() {
            let is_video = product == Product::Video;
            biller.price.price.per_second =
                if is_video { DEFAULT_VIDEO_USD_PER_SEC } else { DEFAULT_AUDIO_USD_PER_SEC };
        }
        let expected =
            expected.or(usage.map(|usage| biller.guess(usage))).map(|charge| Charge { lacks_usage: true, ..charge });
        let cost = expected.map_or(Amount::default(), |charge| charge.amount());
        // A batch cannot be stopped halfway, so its whole cost must fit in the budgets.
        let min_cost = if product == Product::Batch { cost.with(MIN_HOLD, f64::max) } else { MIN_HOLD };
        let is_interruption = only_interrupts_session && session_in(target.uri.path()).is_some();
        let budgets = if is_interruption { Vec::new() } else { billing.budgets_of(caller) };
        let is_paid_batch = min_cost.usd > MIN_HOLD.usd;
        let budgets = if is_paid_batch { budgets } else { lift_usd_limits_if_free(budgets, &biller.price) };
        let claim = BudgetRequest {
            budgets,
            task: caller.task_hash,
            min_cost,
            cost_if_replica_dies: cost,
            max_cost: cost,
            task_reservation: None,
        };
        let hold = billing.limiter.hold_budgets(claim, caller, &biller.observers).await?;
        let kind = match product {
            Product::Batch => Some(JobKind::Batch),
            Product::Session => Some(JobKind::Session),
            _ => None,
        };
        let job = kind.map(|kind| NewJob::new(billing, kind, target, caller, expected.unwrap_or_default().usage));
        let id = session_in(target.uri.path()).filter(|_| product == Product::Session);
        let summary = ReplySummary { id, ..ReplySummary::default() };
        Ok(PassThroughBill { biller, product, hold: Some(hold), expected, job, summary })
    }

    pub fn target(&self) -> &Arc<str> {
        &self.biller.target
    }

    /// Charges nothing. For a request that the provider rejected, or that is part of a job that is already tracked.
    pub fn cancel(mut self) {
        (self.expected, self.job, self.summary) = Default::default();
    }

    pub fn into_socket_meter(self, caller: Caller) -> SocketMeter {
        let meter = SocketMeter::new(self.biller.clone(), caller);
        self.cancel();
        meter
    }

    /// Records the usage in a whole reply, or in one event of it.
    pub fn record_reply(&mut self, json: &[u8]) {
        let (new, old) = (ReplySummary::of(json), std::mem::take(&mut self.summary));
        let (id, model, report) = (old.id.or(new.id), old.model.or(new.model), new.report.or(old.report));
        self.summary =
            ReplySummary { id, model, report, seconds: new.seconds.or(old.seconds), ..ReplySummary::default() };
    }

    fn take_charge(&mut self) -> Option<Charge> {
        let ReplySummary { model, report, seconds, .. } = std::mem::take(&mut self.summary);
        let reply_model =
            model.filter(|model| self.biller.price.is_unknown && !self.biller.price_of(Some(model)).is_unknown);
        reply_model.inspect(|model| self.biller.set_model(model));
        let Some(mut report) = report else {
            let mut usage = self.expected.filter(|_| self.product != Product::Batch).map(|charge| charge.usage);
            usage.iter_mut().zip(seconds).for_each(|(usage, seconds)| usage.extras.seconds = seconds);
            return usage.map(|usage| self.biller.guess(usage)).or(self.expected);
        };
        let Usage { input, output, extras, .. } = &mut report.usage;
        match self.product {
            Product::Images if extras.image_output == 0 => extras.image_output = *output,
            Product::Speech if extras.audio_output == 0 => extras.audio_output = *output,
            Product::Transcription if extras.audio_input == 0 => extras.audio_input = *input,
            _ => {}
        }
        let charge = self.biller.charge_for(&report);
        // If the model is not priced by the token, the reported tokens cost zero, so the estimate is charged instead.
        Some(self.expected.filter(|expected| charge.usd == 0.0 && expected.usd > 0.0).unwrap_or(charge))
    }
}

impl Drop for PassThroughBill {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else { return };
        let max_cost = self.expected.map_or(Amount::default(), |charge| charge.amount());
        let job = self.job.take().zip(self.summary.id.as_deref());
        if job.is_some_and(|(job, id)| job.open(id, &self.biller, hold.call, &hold.budgets, max_cost)) {
            return;
        }
        let charge = self.take_charge();
        hold.settle(charge.map(|charge| charge.amount()));
        charge.inspect(|charge| self.biller.report(*charge, &hold.budgets));
    }
}

/// Relays an event stream, and passes each event to a bill.
pub(crate) struct EventTap {
    body: Payload,
    framer: Framer,
    /// Dropped at the end of the stream, so that the bill is settled before the caller sees the end.
    bill: Option<PassThroughBill>,
}

impl EventTap {
    pub fn wrap(body: Payload, bill: PassThroughBill) -> Payload {
        Payload::Arriving(Box::pin(EventTap { body, framer: Framer::default(), bill: Some(bill) }))
    }
}

impl Body for EventTap {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let EventTap { body, framer, bill } = &mut *self;
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if let (Some(Ok(frame)), Some(bill)) = (&frame, bill.as_mut()) {
            framer.push(frame.data_ref().map_or(&[], |data| data));
            std::iter::from_fn(|| framer.next_event())
                .for_each(|event| bill.record_reply(&SseEvent::parse(&event).data));
            if framer.pending() > MAX_EVENT_BYTES {
                framer.finish();
            }
        } else if let Some(mut bill) = bill.take() {
            bill.record_reply(&SseEvent::parse(&framer.finish()).data);
        }
        Poll::Ready(frame)
    }
}
