//! Asks the other gateways on the same store a question, and answers theirs.
//!
//! Nothing but a heartbeat is sent until somebody looks, so the cost follows the viewers and not the calls.

use std::collections::HashSet;
use std::convert::Infallible;
use std::time::Duration;

use tidegate_engine::Engine;
use tidegate_store::{Reading, Store, StoreError};
use tokio::time::{Instant, sleep, timeout};

const GATEWAYS: &str = "gateways";
const QUESTIONS: &str = "questions";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(2);
/// A gateway that has sent no heartbeat for this long is not waited for.
const HEARTBEAT_TTL: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How often a gateway checks for questions: usually, and for `BUSY_TIME` after it has had one.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(250);
const BUSY_POLL_INTERVAL: Duration = Duration::from_millis(20);
const BUSY_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(crate) struct Answers {
    pub bodies: Vec<Vec<u8>>,
    /// How many gateways did not answer in time.
    pub missing: usize,
}

/// This gateway's place among the others.
pub(crate) struct Peers {
    id: u32,
}

fn answers_mailbox(question: u32) -> String {
    format!("answers:{question:x}")
}

impl Peers {
    pub fn new() -> Peers {
        Peers { id: fastrand::u32(..) }
    }

    pub async fn ask(&self, engine: &Engine, question: &[u8]) -> Answers {
        // This count also has programs that use a library, but it falls as soon as a replica leaves.
        let other_replicas = engine.health().replicas.saturating_sub(1);
        let mut answers = Answers { bodies: Vec::new(), missing: other_replicas };
        if let Some(store) = engine.store().filter(|_| other_replicas > 0) {
            let _ = timeout(ANSWER_TIMEOUT, self.collect(store, question, &mut answers)).await;
        }
        answers
    }

    async fn collect(&self, store: &dyn Store, question: &[u8], answers: &mut Answers) -> Result<(), StoreError> {
        let gateways = store.read_mailbox(GATEWAYS, Reading::Peek).await?;
        answers.missing = gateways.iter().filter(|(id, _)| *id != self.id).count().min(answers.missing);
        let number = fastrand::u32(..);
        if answers.missing > 0 {
            store.post(QUESTIONS, number, &[&self.id.to_le_bytes(), question].concat(), ANSWER_TIMEOUT).await?;
        }
        while answers.missing > 0 {
            sleep(BUSY_POLL_INTERVAL / 2).await;
            for (_, body) in store.read_mailbox(&answers_mailbox(number), Reading::Take).await? {
                answers.missing = answers.missing.saturating_sub(1);
                answers.bodies.push(body);
            }
        }
        Ok(())
    }

    /// Answers questions for as long as it is polled. `answer` returns `None` for a question that it does not know.
    pub async fn serve<F: Future<Output = Option<Vec<u8>>>>(
        &self,
        engine: &Engine,
        answer: impl Fn(Vec<u8>) -> F,
    ) -> Infallible {
        let (mut next_heartbeat, mut busy_until) = (Instant::now(), Instant::now());
        let mut seen = HashSet::new();
        loop {
            // A failure of the store is reported by the engine, and the asker notices the missing answer.
            if let Some(store) = engine.store() {
                if next_heartbeat <= Instant::now() && store.post(GATEWAYS, self.id, b"", HEARTBEAT_TTL).await.is_ok() {
                    next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
                }
                if engine.health().replicas > 1
                    && let Ok(questions) = store.read_mailbox(QUESTIONS, Reading::Peek).await
                {
                    let old = std::mem::replace(&mut seen, questions.iter().map(|(number, _)| *number).collect());
                    for (number, message) in questions {
                        if !old.contains(&number)
                            && let Some((asker, question)) = message.split_first_chunk()
                            && *asker != self.id.to_le_bytes()
                            && let Some(body) = answer(question.into()).await
                        {
                            let _ = store.post(&answers_mailbox(number), self.id, &body, ANSWER_TIMEOUT).await;
                            busy_until = Instant::now() + BUSY_TIME;
                        }
                    }
                }
            }
            sleep(if Instant::now() < busy_until { BUSY_POLL_INTERVAL } else { IDLE_POLL_INTERVAL }).await;
        }
    }
}
