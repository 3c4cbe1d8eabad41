//! How long a provider may keep a call waiting.

use std::fmt::{self, Display, Formatter};
use std::time::Duration;

use super::file;
use super::text::SpanError;
use super::units::above_zero;

const DEFAULT_CONNECT: Duration = Duration::from_secs(10);
const DEFAULTS: Deadlines = Deadlines { reply: 600.0, first_content: 600.0, silence: 300.0, no_progress: 3600.0 };

/// The timeouts configured for the whole gateway, a provider or a profile.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Timeouts {
    pub connect: Option<Duration>,
    pub reply: Option<Duration>,
    pub first_content: Option<Duration>,
    pub silence: Option<Duration>,
    pub no_progress: Option<Duration>,
}

/// The effective timeouts of one call, in seconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadlines {
    /// The maximum time for all of a non-streamed reply.
    pub reply: f64,
    /// The longest gap between a stream's bytes, until the first part of the answer arrives.
    pub first_content: f64,
    /// The longest gap between a stream's bytes after that.
    pub silence: f64,
    /// The longest that a stream may send only pings.
    pub no_progress: f64,
}

impl Timeouts {
    pub(super) fn read(raw: &file::Timeouts) -> Result<Timeouts, SpanError> {
        Ok(Timeouts {
            connect: above_zero(&raw.connect)?,
            reply: above_zero(&raw.reply)?,
            first_content: above_zero(&raw.first_content)?,
            silence: above_zero(&raw.silence)?,
            no_progress: above_zero(&raw.no_progress)?,
        })
    }

    /// Fills unset timeouts from `other`.
    pub(crate) fn or(self, other: Timeouts) -> Timeouts {
        Timeouts {
            connect: self.connect.or(other.connect),
            reply: self.reply.or(other.reply),
            first_content: self.first_content.or(other.first_content),
            silence: self.silence.or(other.silence),
            no_progress: self.no_progress.or(other.no_progress),
        }
    }

    pub(crate) fn connect(&self) -> Duration {
        self.connect.unwrap_or(DEFAULT_CONNECT)
    }

    /// Fills in the defaults. Each default is at least `client_timeout`, so that the gateway does not time out before
    /// the client does.
    pub(crate) fn deadlines(&self, client_timeout: Option<f64>) -> Deadlines {
        let seconds = |set: Option<Duration>, default: f64| {
            set.map_or(default.max(client_timeout.unwrap_or(0.0)), |set| set.as_secs_f64())
        };
        Deadlines {
            reply: seconds(self.reply, DEFAULTS.reply),
            first_content: seconds(self.first_content, DEFAULTS.first_content),
            silence: seconds(self.silence, DEFAULTS.silence),
            no_progress: seconds(self.no_progress, DEFAULTS.no_progress),
        }
    }

    /// The name, configured value and default of each timeout except `connect`.
    fn by_name(&self) -> [(&'static str, Option<Duration>, f64); 4] {
        [
            ("reply", self.reply, DEFAULTS.reply),
            ("first_content", self.first_content, DEFAULTS.first_content),
            ("silence", self.silence, DEFAULTS.silence),
            ("no_progress", self.no_progress, DEFAULTS.no_progress),
        ]
    }

    pub(super) fn describe_overrides(&self, f: &mut Formatter) -> fmt::Result {
        let all = [("connect", self.connect)].into_iter().chain(self.by_name().map(|(name, set, _)| (name, set)));
        all.filter_map(|(name, set)| Some((name, set?)))
            .try_for_each(|(name, timeout)| writeln!(f, "  timeout        {name} {timeout:?}"))
    }
}

impl Display for Timeouts {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "timeouts\n  connect        {:?}", self.connect())?;
        self.by_name().into_iter().try_for_each(|(name, set, default)| match set {
            Some(timeout) => writeln!(f, "  {name:<15}{timeout:?}"),
            None => writeln!(f, "  {name:<15}{default}s, or the client's timeout if longer"),
        })
    }
}
