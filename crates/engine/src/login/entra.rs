//! Microsoft Entra ID.

use std::time::SystemTime;

use azure_core::credentials::{AccessToken, TokenCredential};
use azure_core::error::ErrorKind;
use azure_core::http::{ClientOptions, RetryOptions};
use azure_identity::{
    ClientSecretCredential, ClientSecretCredentialOptions, DeveloperToolsCredential, ManagedIdentityCredential,
    ManagedIdentityCredentialOptions, UserAssignedId, WorkloadIdentityCredential,
};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::source::{Credentials, FetchResult, Fetched, Hidden};
use crate::error_chain::{BoxError, Cause};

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

/// Entra refuses in JSON, so a reply that cannot be read is a proxy's error page.
pub(super) fn is_transient(cause: &Cause) -> bool {
    cause.downcast_ref::<azure_core::Error>().is_some_and(|error| match error.kind() {
        ErrorKind::HttpResponse { status, .. } => status.is_server_error() || u16::from(*status) == 429,
        kind => matches!(kind, ErrorKind::Connection | ErrorKind::Io | ErrorKind::DataConversion),
    })
}

impl Source {
    /// An error may quote the secret, or the form in which it was sent.
    pub(super) fn redact(&self, text: String) -> String {
        const FORM_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'*').remove(b'-').remove(b'.').remove(b'_');
        let Identity::ClientSecret { secret: Hidden(secret), .. } = &self.identity else { return text };
        let encoded = utf8_percent_encode(secret, FORM_ESCAPES).to_string();
        text.replace(secret, "[redacted]").replace(&encoded, "[redacted]")
    }

    /// Each credential object caches its token, so a new one is made for each refresh.
    async fn token(&self) -> Result<AccessToken, BoxError> {
        let scopes = &[self.scope];
        Ok(match &self.identity {
            Identity::ClientSecret { tenant, client, secret } => {
                // The library's own retries would take a minute, and hide the cause meanwhile.
                let client_options = ClientOptions { retry: RetryOptions::none(), ..ClientOptions::default() };
                let options = Some(ClientSecretCredentialOptions { client_options });
                let credential = ClientSecretCredential::new(tenant, client.clone(), secret.0.clone().into(), options)?;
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
