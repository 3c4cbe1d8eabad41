//! Keeps this replica's time close to the store's, without following a jump of the store's clock.

use tidegate_policy::Time;
use tidegate_store::WallClock;

use super::Limiter;

/// A difference from the store's clock is corrected gradually, by this many seconds per second.
const SLEW_RATE: f64 = 0.01;
/// A smaller difference than this is not a jump.
const JUMP_SECS: f64 = 2.0;

pub(super) struct ClockSync {
    wall: WallClock,
    /// How far the system's time was ahead of this process's clock, when the two last agreed on what had passed.
    wall_lead: f64,
    last_view: Time,
}

impl ClockSync {
    pub fn new(limiter: &Limiter, wall: WallClock) -> ClockSync {
        ClockSync { wall_lead: wall() - limiter.clock.now(), wall, last_view: Time::default() }
    }

    pub fn follow(&mut self, limiter: &Limiter, requested_at: Time, store_time: Time) {
        let now = limiter.now();
        let elapsed = now.since(std::mem::replace(&mut self.last_view, now)).min(10.0);
        // If the system's time has jumped too, this machine was asleep. Time never steps back: rate-limit buckets would
        // stop refilling until it caught up.
        let slept = ((self.wall)() - limiter.clock.now() - self.wall_lead).min(store_time - now);
        if slept > JUMP_SECS {
            let mut state = limiter.lock();
            limiter.shift_clock(slept);
            state.limiter_state.follow_jump(slept, limiter.now());
            self.wall_lead += slept;
        } else if now - requested_at < 0.25 {
            let lag = store_time - (requested_at + (now - requested_at) / 2.0);
            limiter.shift_clock(lag.clamp(-SLEW_RATE * elapsed, SLEW_RATE * elapsed));
            limiter.limiter_state().set_clock_offset(if lag.abs() > JUMP_SECS { -lag } else { 0.0 });
        }
    }
}
