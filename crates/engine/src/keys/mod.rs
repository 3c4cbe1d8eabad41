//! Tidegate's own keys, and what each may do.

mod changes;
mod entry;
mod expiry;
mod file;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub use changes::KeyChange;
pub use entry::KeyEntry;
pub use expiry::Expiry;
pub use file::KeyFile;
use http::request::Parts;
use http::{HeaderMap, HeaderName, StatusCode, Uri};
use serde::{Deserialize, Serialize};
use tidegate_policy::{Amount, BudgetPeriod, Class, ConfiguredLimits, Priority};
use tidegate_wire::Scan;
use wildmatch::WildMatch;

use crate::credentials::{is_tidegate_key, presented_keys, strip_credentials};
use crate::{Refusal, wall_time};

/// Carries the Tidegate key when the standard authentication header already holds the caller's API key.
const KEY_HEADER: HeaderName = HeaderName::from_static("x-tidegate-key");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Calls models.
    #[default]
    Agent,
    /// Reads the dashboard, the admin API and the metrics.
    Viewer,
    /// Can do all that a viewer can, and also answer inbox items and reset guards.
    Admin,
}

/// What a Tidegate key allows. In a request's extensions, it identifies the caller.
#[derive(Clone, Debug)]
pub struct Grant {
    pub name: String,
    pub role: Role,
    /// The team whose spending this key's calls are, or to whose figures a viewer is confined.
    pub team: Option<String>,
    pub expires: Option<Expiry>,
    /// The hash of the secret.
    hash: blake3::Hash,
    /// This is the grant of a secret that a rotation has replaced.
    is_replaced: bool,
    pub(crate) tenant: u64,
    allowed_routes: Vec<WildMatch>,
    forbidden_targets: Vec<WildMatch>,
    pub(crate) max_profile: Priority,
    pub(crate) budget: Option<(BudgetPeriod, Amount)>,
    pub(crate) limits: ConfiguredLimits,
    /// Callers with this key are trusted to give their own agent names.
    pub(crate) shared: bool,
    /// Allows the paths that are forwarded without routes or guards, such as files and batches.
    pub(crate) passthrough: bool,
}

/// Goes in the extensions of a request that was refused for an expired key, so that the refusal can be attributed.
#[derive(Clone)]
pub struct ExpiredKey(pub Arc<Grant>);

/// Marks a request that needs no Tidegate key, as only local programs can reach the listener. It goes in the request's
/// extensions in place of a [`Grant`]. A request with neither is refused.
#[derive(Clone, Copy, Debug)]
pub struct LocalCaller;

impl Grant {
    pub fn forbid(&self, what: &str) -> Refusal {
        Refusal::new(Class::Auth, format!("the key `{}` may not {what}", self.name)).with_status(StatusCode::FORBIDDEN)
    }

    fn check_expiry(&self) -> Result<(), Refusal> {
        let Some(expiry) = self.expires.filter(|expiry| expiry.time() <= wall_time()) else { return Ok(()) };
        let message = match self.is_replaced {
            true => format!("the key `{}` has a new secret, and this one stopped working at {expiry}", self.name),
            false => format!("the key `{}` expired at {expiry}", self.name),
        };
        Err(Refusal::new(Class::Auth, message))
    }

    pub(crate) fn has_rate_limits(&self) -> bool {
        !self.limits.rates.is_empty()
    }

    pub(crate) fn limits_models(&self) -> bool {
        !(self.allowed_routes.is_empty() && self.forbidden_targets.is_empty())
    }

    /// Checks that the key may request `model`, which is the name in the caller's request.
    pub(crate) fn check_route(&self, model: &str) -> Result<(), Refusal> {
        if self.allowed_routes.is_empty() || self.allowed_routes.iter().any(|pattern| pattern.matches(model)) {
            return Ok(());
        }
        let routes = self.allowed_routes.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        Err(self.forbid(&format!("call this model; it may call: {routes}")))
    }

    pub(crate) fn check_fallbacks(&self, scan: &Scan) -> Result<(), Refusal> {
        if scan.has_fallbacks && self.limits_models() {
            return Err(self.forbid("list further models in `models` or `fallbacks`"));
        }
        Ok(())
    }

    /// Checks that the key may reach `target`, which is `provider/model`.
    pub(crate) fn check_target(&self, target: &str) -> Result<(), Refusal> {
        let model = target.split_once('/').map_or(target, |(_, model)| model);
        // Refuse `%`: the provider would decode the name, and could serve a forbidden model.
        let covers_target = |pattern: &WildMatch| pattern.matches(target) || pattern.matches(model);
        if model.contains('%') || self.forbidden_targets.iter().any(covers_target) {
            return Err(self.forbid(&format!("reach {target}")));
        }
        Ok(())
    }
}

/// Whether a Tidegate key is given as the query parameter `key`.
pub fn has_key_in_query(uri: &Uri) -> bool {
    presented_keys(&HeaderMap::new(), uri).any(is_tidegate_key)
}

/// The keys of one file, by their hashes.
#[derive(Default)]
pub struct Keyring {
    current: HashMap<blake3::Hash, Arc<Grant>>,
    /// The secrets that a rotation has replaced. Their grants expire at the end of the grace period.
    replaced: HashMap<blake3::Hash, Arc<Grant>>,
}

impl Keyring {
    pub fn read(path: &Path) -> Result<Keyring, String> {
        KeyFile::read(path)?.keyring().map_err(|error| format!("{}: {error}", path.display()))
    }

    pub fn grants(&self) -> impl Iterator<Item = &Grant> {
        self.current.values().map(|grant| &**grant)
    }

    fn find(&self, hash: &blake3::Hash) -> Result<&Arc<Grant>, Refusal> {
        let grant = self.current.get(hash).or_else(|| self.replaced.get(hash));
        grant.ok_or_else(|| Refusal::new(Class::Auth, "this key is not known here, or has been revoked"))
    }

    /// Checks that the secret which was given the grant `opener` may still use a WebSocket that is passed through.
    pub fn check_open_socket(&self, opener: &Grant) -> Result<(), Refusal> {
        let grant = self.find(&opener.hash)?;
        grant.check_expiry()?;
        if grant.role == Role::Agent && grant.passthrough {
            Ok(())
        } else {
            Err(grant.forbid("use this socket any more"))
        }
    }

    /// Removes the Tidegate key from a request, so that no provider sees it, and adds its grant to the extensions.
    pub fn authenticate(&self, head: &mut Parts) -> Result<Arc<Grant>, Refusal> {
        let in_key_header = head.headers.remove(KEY_HEADER).map(|key| blake3::hash(key.as_bytes()));
        let in_auth_header =
            presented_keys(&head.headers, &head.uri).find(|key| is_tidegate_key(key)).map(blake3::hash);
        if in_auth_header.is_some() {
            strip_credentials(head);
        }
        let missing =
            "this gateway needs one of its own keys, which start with `tg-`; `tidegate keys create` makes one";
        let hash = in_key_header.or(in_auth_header).ok_or_else(|| Refusal::new(Class::Auth, missing))?;
        let grant = self.find(&hash)?;
        grant.check_expiry().inspect_err(|_| _ = head.extensions.insert(ExpiredKey(grant.clone())))?;
        head.extensions.insert(grant.clone());
        Ok(grant.clone())
    }
}
