//! Formats the effective settings for `tidegate check`.

use std::fmt::{self, Display, Formatter};

use jiff::civil::date;
use tidegate_policy::{BreakerRules, Budget, InputBasis, Price, Refill, ResetTimeZone, Spender, TokenRule};

use super::prices::TABLE;
use super::{
    BudgetRule, CacheMode, CacheSettings, Embedding, LimitGroup, Provider, Settings, UnknownModels, size_text,
};
use crate::budget_text::budget_text;
use crate::wall_time;

impl Display for Settings {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "server")?;
        writeln!(f, "  listen         {}", self.listen)?;
        if let Some((certificate, _)) = &self.tls {
            writeln!(f, "  tls_cert       {}", certificate.display())?;
        }
        if let Some(keys) = &self.keys {
            writeln!(f, "  keys           {}", keys.display())?;
        }
        if let Some(redis) = &self.redis {
            writeln!(f, "  store          {redis}")?;
        } else if let Some(data_dir) = &self.data_dir {
            writeln!(f, "  data_dir       {}", data_dir.display())?;
        }
        writeln!(f, "  max_body       {}", size_text(self.max_body_bytes))?;
        writeln!(f, "  max_queue      {}", size_text(self.max_queue_bytes))?;
        writeln!(f, "  max_body_memory {}", size_text(self.max_body_memory_bytes))?;
        writeln!(f, "  max_stored_answers {}", size_text(self.max_stored_answers_bytes))?;
        write!(f, "{}", self.timeouts)?;
        writeln!(f, "  unread         {:?}", self.unread_timeout)?;
        writeln!(f, "  reservation    {:?}", self.reservation_idle)?;
        for provider in &self.providers {
            write!(f, "{provider}")?;
        }
        for BudgetRule { scope, names, period, limit } in &self.budgets {
            let name = names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let spender = Spender { scope: *scope, name, period: *period, ends: 0 };
            writeln!(f, "budget\n  {}", budget_text(&Budget { spender, limit: *limit }))?;
        }
        self.describe_prices(f)?;
        for rule in &self.prices {
            let Price { input, cache_read, cache_write, output, .. } = rule.price.price;
            writeln!(f, "price of {}", rule.models)?;
            writeln!(
                f,
                "  a million tokens: ${input} in, ${cache_read} read from cache, ${cache_write} cached, ${output} out"
            )?;
        }
        self.describe_routes_and_guards(f)?;
        writeln!(f, "alerts")?;
        writeln!(
            f,
            "  webhook        {}",
            self.webhook.as_ref().map_or("none".into(), |webhook| format!("{webhook:?}"))
        )?;
        writeln!(f, "  saturated      after {:?}", self.saturated_after)?;
        for (name, profile) in &self.profiles {
            let retry = profile.retry;
            writeln!(f, "profile {name}")?;
            writeln!(f, "  queue          {}, for at most {:?}", profile.priority.name(), profile.max_wait)?;
            writeln!(
                f,
                "  retries        {}, after {:?} growing {}-fold to {:?}, plus up to {:?}; Retry-After is {}",
                retry.max_retries,
                retry.backoff,
                retry.factor,
                retry.max_backoff,
                retry.jitter,
                if retry.respect_retry_after { "respected" } else { "ignored" },
            )?;
            if profile.outlasts_outages() {
                writeln!(f, "  outages        are waited out")?;
            }
            self.profile_timeouts.get(name).map_or(Ok(()), |timeouts| timeouts.describe_overrides(f))?;
        }
        Ok(())
    }
}

impl Settings {
    fn describe_prices(&self, f: &mut Formatter) -> fmt::Result {
        let midnight = TABLE.renewed().duration_since(date(1970, 1, 1)).as_secs_f64();
        let days = ((wall_time().0 - midnight) / 86_400.0).floor().max(0.0);
        let age = if days == 1.0 { "1 day".into() } else { format!("{days} days") };
        writeln!(f, "prices\n  table          from {}, renewed {}, {age} old", TABLE.source, TABLE.renewed())?;
        let UnknownModels { price: Price { input, output, .. }, refuse } = self.unknown_models;
        let refused = if refuse { ", and are refused under a dollar budget" } else { "" };
        writeln!(f, "  unknown models count at ${input} in and ${output} out, for a million tokens{refused}")
    }

    /// A note that a route's target is retiring or has no known price. Empty otherwise.
    fn target_note(&self, provider: &Provider, model: &str) -> String {
        match TABLE.retirement(provider.kind, provider.model_of(model)) {
            Some((day, Some(successor))) => format!(" (shuts down on {day}; its successor is {successor})"),
            Some((day, None)) => format!(" (shuts down on {day})"),
            None if self.price_of(provider, model).is_unknown => " (no known price)".into(),
            None => String::new(),
        }
    }

    fn describe_routes_and_guards(&self, f: &mut Formatter) -> fmt::Result {
        for (name, route) in &self.routes {
            writeln!(f, "route {name}")?;
            for target in &route.targets {
                let (provider, model) = (&self.providers[target.provider], &target.model);
                writeln!(
                    f,
                    "  target {:<8}{}/{model}{}",
                    target.tier + 1,
                    provider.name,
                    self.target_note(provider, model)
                )?;
            }
            writeln!(f, "  fallback_after {:?}", route.fallback_after)?;
            writeln!(
                f,
                "  reasoning      {}",
                if route.drop_reasoning { "is dropped so that a call can move" } else { "ties a call to its target" }
            )?;
            let CacheSettings {
                max_entries,
                ttl,
                similarity,
                embedding: Embedding::Local(model) | Embedding::Provider(model),
            } = &self.cache;
            match route.cache {
                None => writeln!(f, "  cache          none"),
                Some(CacheMode::Exact) => writeln!(f, "  cache          exact; {max_entries} answers for {ttl:?}"),
                Some(CacheMode::Semantic) => writeln!(
                    f,
                    "  cache          semantic by {model}, from {similarity}; {max_entries} answers for {ttl:?}"
                ),
            }?;
        }
        let BreakerRules { enabled, failures, failure_rate, min_calls, window, cooldown } = self.breaker;
        let opens = format!(
            "for {cooldown}s, after {failures} failures in a row or {failure_rate} of {min_calls} or more calls in {window}s"
        );
        writeln!(f, "breaker\n  opens          {}", if enabled { &opens } else { "never" })?;
        super::guards::describe(&self.guards, f)
    }
}

impl Display for Provider {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "provider {}", self.name)?;
        writeln!(f, "  kind           {}", self.kind.name())?;
        writeln!(f, "  base_url       {}", self.base)?;
        match &self.key {
            Some(key) => writeln!(f, "  key            from {}", key.source)?,
            None => writeln!(f, "  key            the caller's own")?,
        }
        let input = match self.metering.input {
            InputBasis::Tokens => "input",
            InputBasis::Uncached => "uncached input",
            InputBasis::Characters => "input at four characters a token",
        };
        let charge = match self.metering.rule {
            TokenRule::Larger => format!("the larger of {input} and the output cap"),
            TokenRule::Sum => format!("{input} plus the output cap"),
            TokenRule::Used if self.metering.output_weight > 1 => {
                format!("{input} plus {} times the output produced", self.metering.output_weight)
            }
            TokenRule::Used => format!("{input} plus the output produced"),
            TokenRule::Input => format!("{input} only"),
        };
        writeln!(f, "  charges        {charge}, until its headers show otherwise")?;
        writeln!(f, "  token counts   {}", if self.exact_tokens { "exact" } else { "estimated" })?;
        for (deployment, model) in &self.deployments {
            writeln!(f, "  deployment     {deployment} is {model}")?;
        }
        self.timeouts.describe_overrides(f)?;
        if self.limits.is_empty() {
            writeln!(f, "  limits         learned from the provider")?;
        }
        self.limits.iter().try_for_each(|group| write!(f, "{group}"))
    }
}

impl Display for LimitGroup {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "  limits shared by {}", self.name())?;
        for (limit, refill) in &self.ceiling.rates {
            match refill {
                Refill::Continuous { burst } => {
                    writeln!(f, "    {limit}, refilled continuously, {burst}s' worth at once")
                }
                Refill::Window => writeln!(f, "    {limit}, in any 60s"),
                Refill::AtMidnight(ResetTimeZone::Utc) => writeln!(f, "    {limit}, from midnight UTC"),
                Refill::AtMidnight(ResetTimeZone::Pacific) => writeln!(f, "    {limit}, from midnight Pacific time"),
            }?;
        }
        self.ceiling.concurrency.map_or(Ok(()), |limit| writeln!(f, "    {limit} calls at once"))
    }
}
