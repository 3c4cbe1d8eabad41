//! Tracks the conversations that a server has seen, in order of use, and which of them are running.

use std::collections::BTreeMap;

use super::cache_capacity::{CacheCapacity, Reuse};
use crate::calibration::Average;
use crate::{FastHashMap, Time, WarmPrefix};

const MAX_CONVERSATIONS: usize = 1024;
/// A conversation with fewer tokens of its own gives no clear hit or miss.
const MIN_EVIDENCE_TOKENS: f64 = 128.0;
/// The longest pause between turns for which a conversation keeps its place.
const MAX_PAUSE_SECS: f64 = 60.0;

/// What a conversation's latest call was expected to find in the cache.
#[derive(Clone, Copy, Default, PartialEq)]
enum CallKind {
    #[default]
    Hit,
    Miss,
    /// It came from further back than any hit so far, and not as far back as a miss.
    Probe,
}

#[derive(Clone, Copy, Default)]
struct Conversation {
    id: u64,
    own_tokens: f64,
    running: u32,
    latest: CallKind,
    /// Its latest call has ended, and its next has not arrived.
    is_paused: bool,
    ended: Time,
    /// The use before the latest, which is the latest again if that call fails.
    previous_use: Option<u64>,
}

/// One call's place in a conversation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub conversation: u64,
    pub tokens: f64,
    /// What the server has processed before, and may since have evicted.
    pub warm: WarmPrefix,
}

impl Turn {
    /// The tokens that no other conversation shares.
    pub fn own_tokens(&self) -> f64 {
        (self.tokens - self.warm.shared).max(0.0)
    }
}

#[derive(Default)]
pub(super) struct WorkingSet {
    /// Each call that is released is a *use*, and uses are numbered. A conversation is listed under its latest.
    by_last_use: BTreeMap<u64, Conversation>,
    last_uses: FastHashMap<u64, u64>,
    uses: u64,
    pub capacity: CacheCapacity,
    /// Seconds between a conversation's turns.
    pause: Average,
}

/// The conversations that are running, or are expected back soon.
#[derive(Default)]
pub(super) struct Active {
    pub tokens: f64,
    pub paused: usize,
    /// The running ones that are not cached.
    pub joining: usize,
    pub is_probing: bool,
    /// When the first of the paused ones is no longer expected.
    pub first_expiry: Option<Time>,
}

impl WorkingSet {
    fn get_mut(&mut self, id: u64) -> Option<&mut Conversation> {
        self.by_last_use.get_mut(self.last_uses.get(&id)?)
    }

    fn remove(&mut self, id: u64) -> Option<(u64, Conversation)> {
        self.by_last_use.remove_entry(&self.last_uses.remove(&id)?)
    }

    fn insert(&mut self, last_use: u64, conversation: Conversation) {
        self.last_uses.insert(conversation.id, last_use);
        self.by_last_use.insert(last_use, conversation);
        if self.by_last_use.len() > MAX_CONVERSATIONS
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.last_uses.remove(&oldest.id);
        }
    }

    /// Records a call's arrival. If it continues a conversation, returns that conversation's last use.
    pub fn arrive(&mut self, id: u64, now: Time) -> Option<u64> {
        let conversation = self.get_mut(id)?;
        if std::mem::take(&mut conversation.is_paused) {
            let pause = now.since(conversation.ended);
            self.pause.add(pause.min(2.0 * MAX_PAUSE_SECS));
        }
        self.last_uses.get(&id).copied()
    }

    pub fn start(&mut self, turn: &Turn, now: Time) -> Option<Reuse> {
        let (had_place, known) = (self.has_place(turn, now), self.remove(turn.conversation));
        let WarmPrefix { tokens: warm, shared, .. } = turn.warm;
        let reuse = known.filter(|_| warm - shared >= MIN_EVIDENCE_TOKENS).map(|(last_use, known)| {
            let used_since: f64 = self.by_last_use.range(last_use..).map(|(_, other)| other.own_tokens).sum();
            Reuse { distance: known.own_tokens + used_since, hit_share: shared.midpoint(warm) / turn.tokens, had_place }
        });
        let conversation = Conversation {
            id: turn.conversation,
            own_tokens: turn.own_tokens(),
            running: known.map_or(0, |(_, known)| known.running) + 1,
            latest: match reuse.map(|reuse| reuse.distance) {
                _ if had_place => CallKind::Hit,
                Some(distance) if Some(distance) <= self.capacity.longest_hit() => CallKind::Hit,
                Some(distance) if self.capacity.untried().is_some_and(|untried| untried.contains(&distance)) => {
                    CallKind::Probe
                }
                _ => CallKind::Miss,
            },
            previous_use: known.map(|(last_use, _)| last_use),
            ..Conversation::default()
        };
        self.uses += 1;
        self.insert(self.uses, conversation);
        reuse
    }

    pub fn resize(&mut self, id: u64, own_tokens: f64) {
        if let Some(conversation) = self.get_mut(id) {
            conversation.own_tokens = own_tokens.max(0.0);
        }
    }

    pub fn end(&mut self, id: u64, is_answered: bool, now: Time) {
        let Some(conversation) = self.get_mut(id) else { return };
        conversation.running = conversation.running.saturating_sub(1);
        if is_answered {
            (conversation.is_paused, conversation.ended) = (true, now);
        } else if conversation.running == 0
            && let Some((_, conversation @ Conversation { previous_use: Some(last_use), .. })) = self.remove(id)
        {
            self.insert(last_use, conversation);
        }
    }

    /// Seconds for which a conversation is expected back after a turn.
    pub fn usual_pause(&self) -> f64 {
        (self.pause.above_mean(2.0).unwrap_or(0.0) + 0.05).min(MAX_PAUSE_SECS)
    }

    pub fn active(&self, now: Time) -> Active {
        let (mut active, pause) = (Active::default(), self.usual_pause());
        for conversation in self.by_last_use.values() {
            let expiry = Some(conversation.ended + pause).filter(|expiry| conversation.is_paused && now < *expiry);
            if conversation.running > 0 || expiry.is_some() {
                let running = (conversation.running > 0).then_some(conversation.latest);
                active.tokens += conversation.own_tokens;
                active.paused += usize::from(running.is_none());
                active.joining += usize::from(running == Some(CallKind::Miss));
                active.is_probing |= running == Some(CallKind::Probe);
                active.first_expiry = active.first_expiry.into_iter().chain(expiry).min();
            }
        }
        active
    }

    /// The earliest last use of a conversation whose reuse distance is at most `distance`.
    pub fn last_use_within(&self, distance: f64) -> u64 {
        let mut tokens = 0.0;
        let within = self.by_last_use.iter().rev().take_while(|(_, conversation)| {
            tokens += conversation.own_tokens;
            tokens <= distance
        });
        within.last().map_or(u64::MAX, |(last_use, _)| *last_use)
    }

    /// Whether the call's conversation is one of the running ones, back from its usual pause.
    pub fn has_place(&self, turn: &Turn, now: Time) -> bool {
        let known = self.last_uses.get(&turn.conversation).and_then(|last_use| self.by_last_use.get(last_use));
        known.is_some_and(|known| now - known.ended <= self.usual_pause())
    }
}
