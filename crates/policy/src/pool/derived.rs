//! Copies of a pool's meters that are charged separately: for task reservations, and for a cut-off replica's share.

use super::Account;
use crate::meter::Meter;
use crate::{Limit, Time};

/// The account that a learned limit belongs to. `None` for a configured limit, which applies to all accounts.
pub(super) fn owner(limit: &Limit, account: Account) -> Option<Account> {
    (!limit.is_configured()).then_some(account)
}

#[derive(Clone, Debug, Default)]
pub(super) struct DerivedMeters {
    /// Each copy with its owner, as given by [`owner`].
    meters: Vec<(Option<Account>, Limit, Meter)>,
}

impl DerivedMeters {
    /// Copies each of an account's `actual` meters that has no copy yet, and drops copies of limits that are gone.
    pub fn sync<'a>(
        &mut self,
        account: Account,
        actual: impl Iterator<Item = (Limit, &'a Meter)>,
        copy: impl Fn(&Limit, &Meter) -> Meter,
    ) {
        let actual: Vec<_> = actual.collect();
        self.meters.retain(|(held_by, limit, _)| {
            *held_by != owner(limit, account) || actual.iter().any(|(current, _)| current == limit)
        });
        for (limit, meter) in actual {
            if !self.for_account(account).any(|(known, _)| known == limit) {
                self.meters.push((owner(&limit, account), limit, copy(&limit, meter)));
            }
        }
    }

    pub fn for_account(&self, account: Account) -> impl Iterator<Item = (Limit, &Meter)> {
        let own = self.meters.iter().filter(move |(held_by, limit, _)| *held_by == owner(limit, account));
        own.map(|(_, limit, meter)| (*limit, meter))
    }

    pub fn for_account_mut(&mut self, account: Account) -> impl Iterator<Item = (Limit, &mut Meter)> {
        let own = self.meters.iter_mut().filter(move |(held_by, limit, _)| *held_by == owner(limit, account));
        own.map(|(_, limit, meter)| (*limit, meter))
    }

    /// Charges each meter the `amount` computed from its limit and capacity.
    pub fn take(&mut self, account: Account, amount: impl Fn(&Limit, f64) -> f64, now: Time) {
        for (limit, meter) in self.for_account_mut(account) {
            meter.take(amount(&limit, meter.capacity()), now);
        }
    }

    pub fn of_owner(&self, owner: Option<Account>) -> impl Iterator<Item = (Limit, &Meter)> {
        self.meters.iter().filter(move |(held_by, ..)| *held_by == owner).map(|(_, limit, meter)| (*limit, meter))
    }

    /// The copies that belong to `owner`, which is `None` for the configured limits.
    pub fn of_owner_mut(&mut self, owner: Option<Account>) -> impl Iterator<Item = (Limit, &mut Meter)> {
        self.meters.iter_mut().filter(move |(held_by, ..)| *held_by == owner).map(|(_, limit, meter)| (*limit, meter))
    }

    pub fn correct(&mut self, account: Account, extra: impl Fn(&Limit, f64) -> f64, charged_at: Time, now: Time) {
        for (limit, meter) in self.for_account_mut(account) {
            meter.correct(extra(&limit, meter.capacity()), charged_at, now);
        }
    }
}
