//! Formats the effective settings for `tidegate check`.

use std::fmt::{self, Display, Formatter};

use jiff::civil::date;
use tidegate_policy::{
    BreakerRules, Budget, GuardRules, InputBasis, Price, Refill, ResetTimeZone, RetryPolicy, Spender, TokenRule,
};

use super::prices::TABLE;
use super::{
    BudgetRule, CacheMode, CacheSettings, Embedding, LimitGroup, Provider, RouteTarget, Settings, UnknownModels,
    size_text,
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
            match provider.key.as_ref().filter(|_| provider.key_index > 0) {
                Some(key) => writeln!(f, "  also key       from {}, as {}", key.source, provider.id())?,
                None => write!(f, "{provider}")?,
            }
        }
        for BudgetRule { scope, names, period, limit } in &self.budgets {
            let name = names.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
            let spender = Spender { scope: *scope, name, period: *period, ends: 0 };
            writeln!(f, "budget\n  {}", budget_text(&Budget { spender, limit: *limit }))?;
        }
        self.describe_prices(f)?;
        for rule in &self.prices {
            let Price { input, output, .. } = rule.price.price;
            writeln!(f, "price of {}", rule.models)?;
            let read = rule.cache_read.map_or_default(|usd| format!("${usd} read from cache, "));
            let written = rule.cache_write.map_or_default(|usd| format!("${usd} cached, "));
            writeln!(f, "  a million tokens: ${input} in, {read}{written}${output} out")?;
        }
        self.describe_routes(f)?;
        self.describe_breaker_and_guards(f)?;
        let webhook = self.webhook.as_ref().map_or("none".into(), |webhook| format!("{webhook:?}"));
        writeln!(f, "alerts\n  webhook        {webhook}")?;
        writeln!(f, "  saturated      after {:?}", self.saturated_after)?;
        for (name, profile) in &self.profiles {
            let RetryPolicy { max_retries, backoff, factor, max_backoff, jitter, respect_retry_after } = profile.retry;
            writeln!(f, "profile {name}")?;
            writeln!(f, "  queue          {}, for at most {:?}", profile.priority.name(), profile.max_wait)?;
            let delays = format!("after {backoff:?} growing {factor}-fold to {max_backoff:?}, plus up to {jitter:?}");
            let retry_after = if respect_retry_after { "respected" } else { "ignored" };
            writeln!(f, "  retries        {max_retries}, {delays}; Retry-After is {retry_after}")?;
            if let Some(patience) = profile.flex_for {
                writeln!(f, "  tier           flex, and standard once flex has refused for {patience:?}")?;
            }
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
        let renewed_at = TABLE.renewed().duration_since(date(1970, 1, 1)).as_secs_f64();
        let days = ((wall_time().0 - renewed_at) / 86_400.0).floor().max(0.0);
        let age = if days == 1.0 { "1 day".into() } else { format!("{days} days") };
        writeln!(f, "prices\n  table          from {}, renewed {}, {age} old", TABLE.source, TABLE.renewed())?;
        let UnknownModels { price: Price { input, output, .. }, refuse } = self.unknown_models;
        let refused = if refuse { ", and are refused under a dollar budget" } else { "" };
        writeln!(f, "  unknown models count at ${input} in and ${output} out, for a million tokens{refused}")
    }

    /// Says that the vendor will shut the model down, or that it has no known price. Empty if neither is true.
    fn target_note(&self, provider: &Provider, model: &str) -> String {
        match TABLE.retirement(provider.kind, provider.model_of(model)) {
            Some((day, Some(successor))) => format!(" (shuts down on {day}; its successor is {successor})"),
            Some((day, None)) => format!(" (shuts down on {day})"),
            None if !model.contains(['*', '{']) && self.price_of(provider, model).is_unknown => {
                " (no known price)".into()
            }
            None => String::new(),
        }
    }

    fn describe_routes(&self, f: &mut Formatter) -> fmt::Result {
        let CacheSettings { max_entries, ttl, similarity, embedding } = &self.cache;
        let (Embedding::Local(embedder) | Embedding::Provider(embedder)) = embedding;
        self.closed_routes
            .iter()
            .try_for_each(|name| writeln!(f, "route {name}\n  has no targets, so its calls are refused"))?;
        for (name, route) in &self.routes {
            writeln!(f, "route {name}")?;
            for RouteTarget { provider, model, tier, weight } in &route.targets {
                let provider = &self.providers[*provider];
                let note = self.target_note(provider, model);
                let weight = weight.map_or_default(|weight| format!(", with weight {weight}"));
                writeln!(f, "  target {:<8}{}/{model}{weight}{note}", tier + 1, provider.id())?;
            }
            writeln!(f, "  fallback_after {:?}", route.fallback_after)?;
            let reasoning =
                if route.drop_reasoning { "is dropped so that a call can move" } else { "ties a call to its target" };
            writeln!(f, "  reasoning      {reasoning}")?;
            writeln!(f, "  strict         {}", route.strict)?;
            let capacity = format!("{max_entries} answers for {ttl:?}");
            let cache = match route.cache {
                None => "none".into(),
                Some(CacheMode::Exact) => format!("exact; {capacity}"),
                Some(CacheMode::Semantic) => format!("semantic by {embedder}, from {similarity}; {capacity}"),
            };
            writeln!(f, "  cache          {cache}")?;
        }
        Ok(())
    }

    fn describe_breaker_and_guards(&self, f: &mut Formatter) -> fmt::Result {
        let BreakerRules { enabled, failures, failure_rate, min_calls, window, cooldown } = self.breaker;
        let opens = format!(
            "for {cooldown}s, after {failures} failures in a row or {failure_rate} of {min_calls} or more calls in {window}s"
        );
        writeln!(f, "breaker\n  opens          {}", if enabled { &opens } else { "never" })?;

        let GuardRules { cooldown, window, polling_gap, min_calls, warm_up, min_usd, waste_usd, .. } = self.guards;
        writeln!(f, "guards\n  cooldown       {cooldown}s\n  waste          ${waste_usd}")?;
        let loop_text = |calls| format!("{calls} calls without progress, under {polling_gap}s apart");
        let error_text = |rate| format!("{rate} of {min_calls} or more calls in {window}s");
        let cost_text = |factor| format!("{factor} times the usual and over ${min_usd} in {window}s, after {warm_up}s");
        writeln!(f, "  loop           {}", self.guards.loop_calls.map_or("off".into(), loop_text))?;
        writeln!(f, "  error_rate     {}", self.guards.error_rate.map_or("off".into(), error_text))?;
        writeln!(f, "  cost_velocity  {}", self.guards.velocity.map_or("off".into(), cost_text))
    }
}

impl Display for Provider {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(f, "provider {}", self.name)?;
        writeln!(f, "  kind           {}", self.kind.name())?;
        writeln!(f, "  base_url       {}", self.base)?;
        if let Some(location) = &self.location {
            writeln!(f, "  region         {}", location.region)?;
            location.project.iter().try_for_each(|project| writeln!(f, "  project        {project}"))?;
        }
        self.headers.keys().try_for_each(|name| writeln!(f, "  header         {name}"))?;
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
            TokenRule::Reserved => format!("the output cap while a call runs, then {input} plus weighted output"),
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
        for (limit, refill) in &self.limits.rates {
            let refill = match refill {
                Refill::Continuous { burst } => &format!("refilled continuously, {burst}s' worth at once"),
                Refill::Window => "in any 60s",
                Refill::AtMidnight(ResetTimeZone::Utc) => "from midnight UTC",
                Refill::AtMidnight(ResetTimeZone::Pacific) => "from midnight Pacific time",
            };
            writeln!(f, "    {limit}, {refill}")?;
        }
        self.limits.concurrency.map_or(Ok(()), |limit| writeln!(f, "    {limit} calls at once"))
    }
}
