//! AWS's credential chain, and SigV4.

use std::time::SystemTime;

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sdk_sts::error::{ConnectorError, SdkError};
use aws_sdk_sts::operation::assume_role::AssumeRoleError;
use aws_sdk_sts::operation::assume_role_with_web_identity::AssumeRoleWithWebIdentityError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use futures_util::FutureExt;
use http::request::Parts;

use super::source::{Credentials, FetchResult, Fetched};
use crate::error_chain::{BoxError, Cause};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Source {
    pub region: String,
    /// With neither `keys` nor `profile`, the default chain finds the credentials.
    pub keys: Option<aws_credential_types::Credentials>,
    pub profile: Option<String>,
    pub role_arn: Option<String>,
}

/// The region in a profile of AWS's configuration file.
pub(crate) fn profile_region(profile: Option<&str>) -> Option<String> {
    let builder =
        profile.into_iter().fold(ProfileFileRegionProvider::builder(), |builder, name| builder.profile_name(name));
    // The provider reads its files without waiting.
    ProvideRegion::region(&builder.build()).now_or_never()?.map(|region| region.to_string())
}

pub(super) fn is_transient(cause: &Cause) -> bool {
    fn is_outage<E>(error: &SdkError<E>) -> bool {
        error.raw_response().is_none_or(|reply| reply.status().is_server_error() || reply.status().as_u16() == 429)
    }
    cause.is::<ConnectorError>()
        || matches!(cause.downcast_ref(), Some(CredentialsError::ProviderTimedOut(_)))
        || cause.downcast_ref().is_some_and(is_outage::<AssumeRoleError>)
        || cause.downcast_ref().is_some_and(is_outage::<AssumeRoleWithWebIdentityError>)
}

impl Source {
    pub(super) async fn fetch(&self) -> FetchResult {
        let region = Region::new(self.region.clone());
        let base = match (&self.keys, &self.profile) {
            (Some(keys), _) => SharedCredentialsProvider::new(keys.clone()),
            // The default chain would prefer keys in the environment to the profile.
            (None, Some(profile)) => {
                let config = ProviderConfig::without_region().with_region(Some(region.clone()));
                let builder = ProfileFileCredentialsProvider::builder().configure(&config);
                SharedCredentialsProvider::new(builder.profile_name(profile).build())
            }
            (None, None) => {
                SharedCredentialsProvider::new(DefaultCredentialsChain::builder().region(region.clone()).build().await)
            }
        };
        let keys = match &self.role_arn {
            None => base.provide_credentials().await?,
            Some(role) => {
                let config = aws_config::from_env().region(region).credentials_provider(base).load().await;
                let builder = AssumeRoleProvider::builder(role).session_name("tidegate").configure(&config);
                builder.build().await.provide_credentials().await?
            }
        };
        let expires = keys.expiry();
        Ok(Fetched::new(Credentials::Aws(keys), expires, SystemTime::now()))
    }
}

/// Adds the headers that sign a request to Bedrock.
pub(crate) fn sign(
    head: &mut Parts,
    body: &[u8],
    keys: &aws_credential_types::Credentials,
    region: &str,
) -> Result<(), BoxError> {
    let identity = keys.clone().into();
    let builder = SigningParams::builder().identity(&identity).region(region).name("bedrock");
    let parameters = builder.time(SystemTime::now()).settings(SigningSettings::default()).build()?.into();
    // A proxy on the way may change any other header, which would break the signature.
    let is_signed = |name: &str| matches!(name, "host" | "content-type") || name.starts_with("x-amz");
    let headers = head.headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let (headers, uri) = (headers.filter(|(name, _)| is_signed(name)), head.uri.to_string());
    let request = SignableRequest::new(head.method.as_str(), uri, headers, SignableBody::Bytes(body))?;
    let (instructions, _) = aws_sigv4::http_request::sign(request, &parameters)?.into_parts();
    for (name, value) in instructions.headers() {
        head.headers.insert(http::HeaderName::try_from(name)?, value.try_into()?);
    }
    Ok(())
}
