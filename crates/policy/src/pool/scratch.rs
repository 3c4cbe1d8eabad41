//! Copies of a pool's meters that are charged separately, for task reservations and partition shares.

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
    /// Copies each of an account's `real` meters that has no copy yet, and drops copies of limits that are gone.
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

    /// Charges each meter the `amount` computed from its limit and capacity.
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
