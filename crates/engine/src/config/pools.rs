//! Derives pool ids and specs from the settings.

use tidegate_policy::{ConfiguredLimits, PoolId, PoolSpec};
use wildmatch::WildMatch;

use super::{Kind, LimitGroup, Provider, Settings};
use crate::hash::short_hash;

impl Provider {
    pub(crate) fn address(&self) -> [&[u8]; 2] {
        [self.base.authority().as_bytes(), self.base.path().as_bytes()]
    }

    /// `owner_hashes` are those of an API key and a model, or of a limit group's name and an API key.
    pub(crate) fn pool(&self, owner_hashes: [u64; 2]) -> PoolId {
        PoolId(short_hash(self.address().into_iter().chain([owner_hashes.map(u64::to_le_bytes).as_flattened()])))
    }

    pub(crate) fn group_pool_id(&self, group: &LimitGroup) -> PoolId {
        // Include the API key: unrelated configurations can share a data directory and both name a provider `main`.
        let key = self.key.as_ref().filter(|_| self.kind != Kind::Azure).map_or(0, |key| key.identity);
        self.pool([group.name_hash, key])
    }

    pub(crate) fn group_pool_spec(&self, group: &LimitGroup) -> PoolSpec {
        let name = format!("{}/{}", self.name, group.name());
        PoolSpec { name, limits: group.limits.clone(), preset: self.metering }
    }
}

impl Settings {
    /// For a reload: returns `old_specs` updated to these settings, followed by the specs of all configured limits.
    pub(crate) fn revised_pool_specs(&self, old_specs: Vec<(PoolId, PoolSpec)>) -> Vec<(PoolId, PoolSpec)> {
        let revised = old_specs.into_iter().filter_map(|(id, spec)| {
            let (provider_name, models) = spec.name.split_once('/')?;
            let (_, provider) = self.named_provider(provider_name)?;
            // If a new limit covers some of the same models, calls waiting in the old pool keep the old limit.
            let overlaps = |group: &LimitGroup| {
                let overlaps_pattern = |old: &str| {
                    group.covers(old) || group.name().split(", ").any(|new| WildMatch::new(old).matches(new))
                };
                models.split(", ").any(overlaps_pattern)
            };
            let keeps_limits = provider.limits.iter().any(overlaps);
            let limits = if keeps_limits { spec.limits.clone() } else { ConfiguredLimits::default() };
            Some((id, PoolSpec { limits, preset: provider.metering, ..spec }))
        });
        let configured = self.providers.iter().flat_map(|provider| {
            provider.limits.iter().map(|group| (provider.group_pool_id(group), provider.group_pool_spec(group)))
        });
        revised.chain(configured).collect()
    }
}
