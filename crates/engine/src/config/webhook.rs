//! The URL and signing secret of the alert webhook.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;

use super::BaseUrl;

/// `Debug` shows only the origin: for Slack, the path is the credential.
#[derive(Clone)]
pub struct Webhook {
    pub base: BaseUrl,
    path: String,
    secret: Option<Vec<u8>>,
}

impl Webhook {
    pub fn new(url: &str, secret: Option<&str>) -> Result<Webhook, &'static str> {
        const BAD_URL: &str = "a webhook's URL starts with http:// or https://, and holds no user name or password";
        let uri: Uri = url.trim().parse().map_err(|_| BAD_URL)?;
        let (scheme, authority) = uri.scheme().zip(uri.authority()).ok_or(BAD_URL)?;
        const BAD_SECRET: &str = "a secret that starts with `whsec_` goes on in base64";
        let decode = |secret: &str| match secret.strip_prefix("whsec_") {
            Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|_| BAD_SECRET),
            None => Ok(secret.into()),
        };
        Ok(Webhook {
            base: format!("{scheme}://{authority}").parse().map_err(|_| BAD_URL)?,
            path: [uri.path()].into_iter().chain(uri.query()).collect::<Vec<_>>().join("?"),
            secret: secret.map(decode).transpose()?,
        })
    }

    pub(crate) fn path(&self) -> &str {
        &self.path
    }

    pub(crate) fn secret(&self) -> Option<&[u8]> {
        self.secret.as_deref()
    }
}

impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/..., {}", self.base, if self.secret.is_some() { "signed" } else { "not signed" })
    }
}
