//! One spender's balance, and its row in the store.

use super::{Budget, BudgetLedger, Hold, Spender};
use crate::sharing::{Incoming, Outgoing, passes_milestone};
use crate::{Amount, Scope, Stamp, Time};

const ZERO: Amount = Amount { tokens: 0.0, usd: 0.0 };
/// A call that waits for a budget checks it at least once in this time.
const WAITING_SECS: f64 = 1.2;
const WAITING_POLL_SECS: f64 = 0.01;
const MAX_WAITING_POLL_SECS: f64 = 0.25;

/// The other replicas' part of a balance.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerBalance {
    pub held: Amount,
    pub reserved: Amount,
    /// The fraction of the budget that they may spend without asking the store.
    pub lease: f64,
    pub waiting: u32,
    /// What they spent between the last two views.
    recent: Amount,
    /// Counts the views that showed new spending, holds or leases.
    pub changes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct BudgetBalance {
    /// Includes the presumed cost of calls that were in flight when their replica died.
    pub spent: Amount,
    /// Held for this replica's calls, and for the jobs of all replicas.
    pub(super) held: Amount,
    pub(super) holds: u32,
    /// Reserved for the tasks that this replica began.
    pub(super) reserved: Amount,
    /// What this replica has spent since it last heard from the others, if it is cut off from them.
    pub(super) spent_in_partition: Amount,
    pub(super) last_used: Time,
    pub(crate) peers: PeerBalance,
    /// This replica's calls in flight: their number, what they hold, and what they are charged if it dies.
    calls: (u32, Amount, Amount),
    /// What this replica has spent and not reported, and what it has reported with no reply yet.
    unreported: Amount,
    unconfirmed: Amount,
    /// Spending that is not in the row's totals, because it is older than the row.
    carried: Amount,
    limit: Amount,
    waiting_until: Time,
}

/// A single number that grows with an amount.
pub(super) fn magnitude(amount: Amount) -> f64 {
    amount.tokens + 1e6 * amount.usd
}

impl Budget {
    /// The fraction of the budget that `amount` is.
    pub(crate) fn fraction(&self, amount: Amount) -> f64 {
        fraction(amount, self.limit)
    }
}

fn fraction(amount: Amount, limit: Amount) -> f64 {
    (amount.tokens / limit.tokens).max(amount.usd / limit.usd).max(0.0)
}

impl BudgetBalance {
    pub(super) const EMPTY: BudgetBalance = BudgetBalance {
        spent: ZERO,
        held: ZERO,
        holds: 0,
        reserved: ZERO,
        spent_in_partition: ZERO,
        last_used: Time(0.0),
        peers: PeerBalance { held: ZERO, reserved: ZERO, lease: 0.0, waiting: 0, recent: ZERO, changes: 0 },
        calls: (0, ZERO, ZERO),
        unreported: ZERO,
        unconfirmed: ZERO,
        carried: ZERO,
        limit: ZERO,
        waiting_until: Time(0.0),
    };

    pub(super) fn all_held(&self) -> Amount {
        self.held.plus(self.peers.held)
    }

    pub(crate) fn all_reserved(&self) -> Amount {
        self.reserved.plus(self.peers.reserved)
    }

    /// What calls, jobs and tasks have held or reserved, on all replicas.
    pub fn set_aside(&self) -> Amount {
        self.all_held().plus(self.all_reserved())
    }

    /// Whether other replicas have leased a part of the budget, which they give back once a call waits for it.
    pub fn is_leased(&self) -> bool {
        self.peers.lease > 0.0
    }

    pub(super) fn hold(&mut self, amount: Amount, at: Time) {
        (self.holds, self.held, self.last_used) = (self.holds + 1, self.held.plus(amount), at);
    }

    pub(super) fn release_hold(&mut self, amount: Amount) {
        self.holds = self.holds.saturating_sub(1);
        self.held = if self.holds == 0 { ZERO } else { self.held.minus(amount) };
    }

    pub(super) fn hold_for_call(&mut self, hold: &Hold, at: Time) {
        self.hold(hold.max_cost, at);
        let (count, held, if_lost) = self.calls;
        self.calls = (count + 1, held.plus(hold.max_cost), if_lost.plus(hold.cost_if_replica_dies));
    }

    pub(super) fn release_for_call(&mut self, hold: &Hold) {
        self.release_hold(hold.max_cost);
        self.calls = match self.calls {
            (..=1, ..) => (0, ZERO, ZERO),
            (count, held, if_lost) => (count - 1, held.minus(hold.max_cost), if_lost.minus(hold.cost_if_replica_dies)),
        };
    }

    pub(super) fn charge(&mut self, cost: Amount) {
        for sum in [&mut self.spent, &mut self.unreported, &mut self.spent_in_partition] {
            *sum = sum.plus(cost);
        }
    }

    pub(super) fn begin_partition(&mut self, peers: u32) {
        // The others have gone on spending since the last view, at about the rate that it showed.
        let unseen = self.peers.recent.times(2.0 / f64::from(peers.max(1)));
        self.spent_in_partition = self.unreported.plus(self.unconfirmed).plus(unseen);
        self.peers.lease = 0.0;
    }

    /// Treats all that was spent as older than the row.
    pub(super) fn carry_over(&mut self) {
        (self.carried, self.unreported) = (self.spent, ZERO);
    }
}

impl BudgetLedger {
    /// Notes a budget's limit, against which leases are measured.
    pub(crate) fn note_limit(&mut self, budget: &Budget) {
        self.open_balance(&budget.spender).limit = budget.limit;
    }

    /// Returns whether no call was waiting before.
    pub(crate) fn note_waiting(&mut self, spender: &Spender, now: Time) -> bool {
        std::mem::replace(&mut self.open_balance(spender).waiting_until, now + WAITING_SECS) <= now
    }

    /// Prepares to write a balance again, after the store has lost its row.
    pub(crate) fn restore_balance(&mut self, spender: &Spender) {
        let unsaved_jobs = self.unconfirmed_job_charges(spender);
        if let Some(balance) = self.balances.get_mut(spender) {
            balance.carried = balance.spent.minus(balance.unreported.plus(balance.unconfirmed).plus(unsaved_jobs));
        }
    }

    pub(crate) fn report_balance(&mut self, spender: &Spender, outgoing: &mut Outgoing) {
        self.report_job_charges(spender, outgoing);
        let balance = self.open_balance(spender);
        let unreported = std::mem::take(&mut balance.unreported);
        outgoing.totals.add_amount("spent", unreported);
        balance.unconfirmed = balance.unconfirmed.plus(unreported);
        let (_, held, if_lost) = balance.calls;
        outgoing.gauges.add_amount("held", held);
        outgoing.if_lost.add_amount("presumed", if_lost);
        if magnitude(balance.reserved) > 1e-3 {
            outgoing.gauges.add_amount("reserved", balance.reserved);
        }
        if outgoing.now < balance.waiting_until {
            outgoing.gauges.add("waiting", 1);
            let poll_secs = (WAITING_POLL_SECS * f64::from(balance.peers.waiting + 1)).min(MAX_WAITING_POLL_SECS);
            outgoing.poll_at = Some(outgoing.now + poll_secs);
        }
        outgoing.wants_lease = outgoing.poll_at.is_none() && balance.peers.waiting == 0 && !outgoing.is_idle;
        outgoing.report.after = Stamp(magnitude(balance.carried), 0.0);
        if outgoing.report.after > outgoing.stored {
            outgoing.publish(outgoing.report.after, &balance.carried);
        }
    }

    /// Returns the fraction of the budget that is left, and whether this replica's report took it past a milestone.
    pub(crate) fn absorb_balance(&mut self, spender: &Spender, incoming: &Incoming) -> (f64, bool) {
        self.confirm_job_charges(spender);
        let unsaved_jobs = self.unconfirmed_job_charges(spender);
        let (balance, gauges) = (self.open_balance(spender), &incoming.gauges);
        balance.carried = incoming.value().unwrap_or(balance.carried);
        let in_row = incoming.totals.amount("spent").plus(gauges.amount("presumed"));
        let (spent, peers) = (balance.carried.plus(in_row).plus(balance.unreported).plus(unsaved_jobs), balance.peers);
        let (held, reserved, lease) = (gauges.amount("held"), gauges.amount("reserved"), gauges.get("lease").max(0.0));
        let has_grown = spent.exceeds(balance.spent)
            || held.plus(reserved).exceeds(peers.held.plus(peers.reserved))
            || lease > peers.lease;
        balance.peers = PeerBalance {
            held,
            reserved,
            lease,
            waiting: gauges.count("waiting"),
            recent: incoming.previous.map_or(ZERO, |_| incoming.added.amount("spent")),
            changes: peers.changes + u64::from(has_grown),
        };
        let stored = balance.carried.plus(in_row);
        let [before, after] = [stored.minus(balance.unconfirmed), stored].map(|spent| fraction(spent, balance.limit));
        // Most agents and tasks never get this far, and there are too many to announce.
        let is_notable = after >= 0.5 || matches!(spender.scope, Scope::Fleet | Scope::Team | Scope::Key);
        (balance.spent, balance.unconfirmed) = (spent, ZERO);
        balance.last_used = incoming.now;
        let room = 1.0 - fraction(spent.plus(balance.set_aside()), balance.limit).min(1.0);
        (room, is_notable && passes_milestone(before, after))
    }
}
