//! Groups deployments into providers.

use std::collections::{HashMap, HashSet};

use indexmap::IndexMap;

use super::connection::Connection;
use super::deployment::{Deployment, Limits, Price};
use super::notes::{Heading, Notes};

pub struct Provider {
    pub name: String,
    pub connection: Connection,
    /// The variables that hold its API keys.
    pub keys: Vec<String>,
    /// Each of these maps is by model.
    pub base_models: IndexMap<String, String>,
    pub limits: IndexMap<String, Limits>,
    pub prices: IndexMap<String, Price>,
}

/// A deployment, and the name of the provider that it went to.
pub struct Member {
    pub provider: String,
    pub deployment: Deployment,
}

/// Returns the providers in the order of their first use, and the deployments in their own order.
pub fn group(deployments: Vec<Deployment>, notes: &Notes) -> (Vec<Provider>, Vec<Member>) {
    let mut by_connection: IndexMap<&Connection, Vec<usize>> = IndexMap::new();
    for (index, deployment) in deployments.iter().enumerate() {
        by_connection.entry(&deployment.connection).or_default().push(index);
    }
    // Connections that differ only in the API key, and serve the same models alike, become one with several keys.
    let mut groups: IndexMap<_, (Vec<String>, Vec<usize>)> = IndexMap::new();
    for (connection, indexes) in by_connection {
        let may_share = connection.key.is_some() && connection.kind != "azure";
        let shared = Connection { key: connection.key.clone().filter(|_| !may_share), ..connection.clone() };
        let served: Vec<_> = indexes.iter().map(|index| service(&deployments[*index])).collect();
        let (keys, members) = groups.entry((shared, may_share, served)).or_default();
        keys.extend(connection.key.clone());
        members.extend(indexes);
    }
    let firsts: Vec<_> = groups.values().map(|(_, indexes)| &deployments[indexes[0]]).collect();
    let mut provider_of = vec![String::new(); deployments.len()];
    let mut providers = Vec::new();
    for ((keys, indexes), name) in groups.into_values().zip(names(&firsts)) {
        let connection = deployments[indexes[0]].connection.clone();
        let mut provider = Provider::new(name, connection, keys);
        for index in indexes {
            provider.add(&deployments[index], notes);
            provider_of[index].clone_from(&provider.name);
        }
        provider.limits.retain(|_, limits| limits.iter().any(Option::is_some));
        provider.limits.sort_by_cached_key(|model, _| breadth(model));
        provider.prices.sort_by_cached_key(|model, _| breadth(model));
        providers.push(provider);
    }
    let members =
        provider_of.into_iter().zip(deployments).map(|(provider, deployment)| Member { provider, deployment });
    (providers, members.collect())
}

/// Everything about a deployment apart from its connection, in a form that can be hashed.
fn service(deployment: &Deployment) -> impl std::hash::Hash + Eq {
    let Deployment { name, model, base_model, limits, price, order, weight, .. } = deployment;
    let price = price.map(|price| (price.dollars.map(|dollars| dollars.map(f64::to_bits)), price.sizes));
    (name, model, base_model, limits, price, order, weight.map(f64::to_bits))
}

/// Sorts exact names before patterns, and narrow patterns before wide ones, since the first match applies.
pub fn breadth(pattern: &str) -> Option<(isize, usize)> {
    let stars = pattern.matches('*').count();
    (stars > 0).then(|| (stars as isize - pattern.len() as isize, stars))
}

/// Names each provider after its vendor. If that is not enough, its region or host is added, and then a number.
fn names(firsts: &[&Deployment]) -> Vec<String> {
    let wanted = |first: &Deployment| (first.connection.name(first.vendor), first.connection.place());
    let wanted: Vec<_> = firsts.iter().map(|first| wanted(first)).collect();
    let mut places: HashMap<&str, HashSet<_>> = HashMap::new();
    for (name, place) in &wanted {
        places.entry(name).or_default().insert(place);
    }
    let (mut taken, mut next_number) = (HashSet::new(), HashMap::new());
    let name = |(name, place): &(String, Option<String>)| {
        let place = place.as_ref().filter(|place| places[name.as_str()].len() > 1 && *place != name);
        let stem = match place {
            Some(place) if place.starts_with(name) => place.clone(),
            Some(place) => format!("{name}-{place}"),
            None => name.clone(),
        };
        let mut name = stem.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-");
        let (stem, number) = (name.clone(), next_number.entry(name.clone()).or_insert(1));
        while !taken.insert(name.clone()) {
            *number += 1;
            name = format!("{stem}-{number}");
        }
        name
    };
    wanted.iter().map(name).collect()
}

impl Provider {
    pub fn new(name: String, connection: Connection, keys: Vec<String>) -> Provider {
        let (base_models, limits, prices) = Default::default();
        Provider { name, connection, keys, base_models, limits, prices }
    }

    fn add(&mut self, deployment: &Deployment, notes: &Notes) {
        let model = &deployment.model;
        let conflict = |what: &str, outcome: &str| {
            let text = format!("its entries differ in their {what}, which Tidegate keeps by model; {outcome}");
            notes.add(Heading::Changed, &format!("{}/{model}", self.name), text);
        };
        if let Some(base) = &deployment.base_model
            && self.base_models.entry(model.clone()).or_insert_with(|| base.clone()) != base
        {
            conflict("`base_model`", "the first was kept");
        }
        if let Some(price) = deployment.price {
            let kept = self.prices.entry(model.clone()).or_insert(price);
            if *kept != price {
                conflict("prices", "the highest was kept");
                *kept = if price > *kept { price } else { *kept };
            }
        }
        let kept = self.limits.entry(model.clone()).or_insert(deployment.limits);
        if *kept != deployment.limits {
            conflict("limits", "the highest that is given applies to them all");
            *kept = std::array::from_fn(|index| kept[index].max(deployment.limits[index]));
        }
        if deployment.limits[..4].iter().any(Option::is_some) {
            let text = "calls wait when they reach these limits, which LiteLLM by default uses only to share out calls";
            notes.add(Heading::Changed, "rpm, tpm", text);
        }
    }
}
