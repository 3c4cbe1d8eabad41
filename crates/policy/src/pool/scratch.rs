//! A second set of meters, copied from a pool's own when first needed and then kept by other rules.

use serde::{Deserialize, Serialize};

use super::Account;
use crate::meter::Meter;
use crate::{Limit, Time};

/// A learned limit belongs to one account, and a configured one to all.
fn owner(limit: &Limit, account: Account) -> Option<Account> {
    (!limit.is_configured()).then_some(account)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ScratchMeters {
    meters: Vec<(Option<Account>, Limit, Meter)>,
}

impl ScratchMeters {
    /// Makes sure that each of an account's `real` meters has its copy, and that no other is left.
    pub fn follow<'a>(
        &mut self,
        account: Account,
        real: impl Iterator<Item = (Limit, &'a Meter)>,
        copy: impl Fn(&Limit, &Meter) -> Meter,
    ) {
        let real: Vec<_> = real.collect();
        self.meters.retain(|(whose, limit, _)| {
            *whose != owner(limit, account) || real.iter().any(|(still, _)| still == limit)
        });
        for (limit, meter) in real {
            if !self.of(account).any(|(known, _)| known == limit) {
                self.meters.push((owner(&limit, account), limit, copy(&limit, meter)));
            }
        }
    }

    pub fn of(&self, account: Account) -> impl Iterator<Item = (Limit, &Meter)> {
        let own = self.meters.iter().filter(move |(whose, limit, _)| *whose == owner(limit, account));
        own.map(|(_, limit, meter)| (*limit, meter))
    }

    fn of_mut(&mut self, account: Account) -> impl Iterator<Item = &mut (Option<Account>, Limit, Meter)> {
        self.meters.iter_mut().filter(move |(whose, limit, _)| *whose == owner(limit, account))
    }

    /// Takes from each meter what `amount` says, given its limit and its capacity.
    pub fn take(&mut self, account: Account, amount: impl Fn(&Limit, f64) -> f64, now: Time) {
        for (_, limit, meter) in self.of_mut(account) {
            meter.take(amount(limit, meter.capacity()), now);
        }
    }

    pub fn correct(&mut self, account: Account, extra: impl Fn(&Limit, f64) -> f64, taken: Time, now: Time) {
        for (_, limit, meter) in self.of_mut(account) {
            meter.correct(extra(limit, meter.capacity()), taken, now);
        }
    }
}
