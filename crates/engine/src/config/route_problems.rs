//! Finds, without sending anything, the routes and targets that cannot work.

use jiff::civil::Date;

use super::prices::TABLE;
use super::routes::captures;
use super::{Kind, Provider, Route, RouteTarget, Settings};

impl Settings {
    /// One sentence for each problem.
    pub fn route_problems(&self, today: Date) -> Vec<String> {
        let mut problems = Vec::new();
        for route in self.routes.values() {
            let earlier = self.route_patterns.iter().take_while(|pattern| **pattern != route.name);
            // A pattern with no `/` leaves `provider/model` to later ones.
            let covers = |pattern: &&String| {
                captures(pattern, &route.name).is_some()
                    && (pattern.contains('/') || self.split_provider(&route.name).is_none())
            };
            if let Some(pattern) = earlier.filter(|_| route.name.contains('*')).find(covers) {
                problems.push(format!("route `{}` is never used, because `{pattern}` comes first", route.name));
            }
            for target in route.targets.iter().filter(|target| self.providers[target.provider].key_index == 0) {
                let label = format!("{}/{}", self.providers[target.provider].name, target.model);
                let problem = self.target_problem(route, target, today);
                problems.extend(problem.map(|problem| format!("route `{}`: {label} {problem}", route.name)));
            }
        }
        problems
    }

    fn target_problem(&self, route: &Route, target: &RouteTarget, today: Date) -> Option<String> {
        let (provider, first) = (&self.providers[target.provider], &route.targets[0]);
        let first_provider = &self.providers[first.provider];
        let gets_callers_key = first_provider.key.is_none() && first_provider.is_same_service(provider);
        // It also gets the key of a caller in its own dialect, if no earlier target speaks that.
        let leads_dialect = || {
            let in_dialect =
                |other: &&RouteTarget| self.providers[other.provider].kind.dialect() == provider.kind.dialect();
            route.targets.iter().find(in_dialect).is_some_and(|other| other.provider == target.provider)
        };
        if provider.key.is_none() && provider.needs_key() && !gets_callers_key {
            let when = if leads_dialect() { "when the call is in another dialect" } else { "at all" };
            return Some(format!("gets no API key {when}; give provider `{}` an `api_key_env`", provider.name));
        }
        // For a pattern, the pattern itself stands in for the model.
        let model = &target.model.replace('*', &route.name);
        if let Some(problem) = model_problem(provider, provider.model_of(model)) {
            return Some(problem);
        }
        if model.contains("embed") != first.model.replace('*', &route.name).contains("embed") {
            return Some("and the first target are not both for embeddings".into());
        }
        // A cloud's dates are only the earliest possible.
        let is_at_maker = provider.location.is_none() && provider.base.is_default();
        let (day, successor) = self.retirement(provider, model).filter(|(day, _)| *day < today && is_at_maker)?;
        Some(format!("was shut down on {day}{}", successor.map_or_default(|name| format!("; its successor is {name}"))))
    }

    /// The date on which the provider's own service shuts the model down, and the replacement that it recommends.
    pub(crate) fn retirement(&self, provider: &Provider, model: &str) -> Option<(Date, Option<&'static str>)> {
        // A reseller has its own dates.
        let has_own_dates = provider.kind.makes_models() || provider.location.is_some();
        let (day, successor) = TABLE.retirement(provider.kind, provider.model_of(model)).filter(|_| has_own_dates)?;
        Some((day.parse().ok()?, successor))
    }
}

fn model_problem(provider: &Provider, model: &str) -> Option<String> {
    if !provider.is_in_region_of(model) {
        return Some(format!("is for another continent than the region of provider `{}`", provider.name));
    }
    let maker = if model.contains("anthropic.claude") { Kind::Bedrock } else { Kind::maker_of(model)? };
    // Another address may be a proxy that has any model.
    let has_known_models = provider.location.is_some() || (provider.base.is_default() && provider.kind.makes_models());
    (has_known_models && !provider.serves(model))
        .then(|| format!("is a model of `{}`, and this provider is `{}`", maker.name(), provider.kind.name()))
}
