//! Microsoft Entra ID.

use std::time::SystemTime;

use azure_core::credentials::{AccessToken, TokenCredential};
use azure_identity::{
    ClientSecretCredential, DeveloperToolsCredential, ManagedIdentityCredential, ManagedIdentityCredentialOptions,
    UserAssignedId, WorkloadIdentityCredential,
};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};

use super::source::{Credentials, FetchResult, Fetched, Hidden};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Identity {
    ClientSecret {
        tenant: String,
        client: String,
        secret: Hidden,
    },
    Workload,
    /// Whoever is signed in to the Azure CLI, or else the machine's managed identity.
    Ambient {
        client: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Source {
    pub identity: Identity,
    pub scope: &'static str,
}

impl Source {
    /// Each credential object caches its token, so a new one is made for each refresh.
    async fn token(&self) -> Result<AccessToken, Box<dyn std::error::Error + Send + Sync>> {
        let scopes = &[self.scope];
        Ok(match &self.identity {
            Identity::ClientSecret { tenant, client, secret } => {
                let credential = ClientSecretCredential::new(tenant, client.clone(), secret.0.clone().into(), None)?;
                credential.get_token(scopes, None).await?
            }
            Identity::Workload => WorkloadIdentityCredential::new(None)?.get_token(scopes, None).await?,
            Identity::Ambient { client } => match DeveloperToolsCredential::new(None)?.get_token(scopes, None).await {
                Ok(token) => token,
                Err(_) => {
                    let user_assigned_id = client.clone().map(UserAssignedId::ClientId);
                    let options = ManagedIdentityCredentialOptions { user_assigned_id, ..Default::default() };
                    let token = ManagedIdentityCredential::new(Some(options))?.get_token(scopes, None).await;
                    let hint = "AZURE_CLIENT_SECRET is not set, the Azure CLI is not signed in, and";
                    token.map_err(|error| format!("{hint} the managed identity failed: {error}"))?
                }
            },
        })
    }

    pub(super) async fn fetch(&self) -> FetchResult {
        let AccessToken { token, expires_on } = self.token().await?;
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", token.secret()))?;
        bearer.set_sensitive(true);
        let headers = HeaderMap::from_iter([(AUTHORIZATION, bearer)]);
        Ok(Fetched::new(Credentials::Headers(headers), Some(expires_on.into()), SystemTime::now()))
    }
}
