//! Google's application default credentials, or those in a given file.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use google_cloud_auth::credentials::{
    Builder, CacheableResource, Credentials as Client, external_account, impersonated, service_account, user_account,
};
use google_cloud_auth::errors::CredentialsError;
use serde_json::Value;

use super::source::{Credentials, FetchResult, Fetched, Hidden};
use crate::error_chain::{BoxError, Cause};

const SCOPES: [&str; 1] = ["https://www.googleapis.com/auth/cloud-platform"];
/// Google's client refreshes its own token and does not say when that expires, so it is asked often.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const ASSUMED_LIFE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Source {
    Default,
    File(PathBuf),
    Json(Hidden),
}

pub(super) fn is_transient(cause: &Cause) -> bool {
    cause.downcast_ref().is_some_and(CredentialsError::is_transient)
}

impl Source {
    /// The contents of the credentials file. `None` for the default credentials.
    pub fn read(&self) -> Result<Option<Value>, BoxError> {
        let text = match self {
            Source::Default => return Ok(None),
            Source::File(path) => {
                &std::fs::read_to_string(path).map_err(|error| format!("{}: {error}", path.display()))?
            }
            Source::Json(Hidden(text)) => text,
        };
        let parsed = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        Ok(Some(parsed.map_err(|error| format!("Google's credentials are not JSON: {error}"))?))
    }

    fn client(&self) -> Result<Client, BoxError> {
        let Some(json) = self.read()? else { return Ok(Builder::default().with_scopes(SCOPES).build()?) };
        Ok(match json["type"].as_str().unwrap_or_default() {
            "service_account" => {
                let scopes = service_account::AccessSpecifier::from_scopes(SCOPES);
                service_account::Builder::new(json).with_access_specifier(scopes).build()?
            }
            "authorized_user" => user_account::Builder::new(json).with_scopes(SCOPES).build()?,
            "external_account" => external_account::Builder::new(json).with_scopes(SCOPES).build()?,
            "impersonated_service_account" => impersonated::Builder::new(json).with_scopes(SCOPES).build()?,
            _ => return Err("Google's credentials have no known `type`".into()),
        })
    }

    pub(super) async fn fetch(&self, cached: &mut Option<Client>) -> FetchResult {
        let client = match cached {
            Some(client) => client,
            None => cached.insert(self.client()?),
        };
        let CacheableResource::New { data: headers, .. } = client.headers(http::Extensions::new()).await? else {
            return Err("Google's client gave no token".into());
        };
        let expires = SystemTime::now() + ASSUMED_LIFE;
        Ok(Fetched { credentials: Credentials::Headers(headers), expires, refresh_after: POLL_INTERVAL })
    }
}
