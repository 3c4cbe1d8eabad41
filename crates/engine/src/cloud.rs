//! Sends a target's request. For a cloud, first signs in, and rewrites and signs the request.

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response};
use tidegate_policy::{Class, Tier};
use tidegate_wire::Operation;
use tidegate_wire::cloud::{bedrock, vertex};

use crate::config::{Kind, Location};
use crate::login::{Credentials, Login, aws};
use crate::route::Target;
use crate::upstream::{Download, SendError};
use crate::{BoxError, Payload, Refusal};

impl Target<'_> {
    fn login(&self) -> Option<&Login> {
        self.provider.key.as_ref()?.login()
    }

    /// Waits only if the provider's sign-in has no valid credentials.
    pub async fn sign_in(&mut self) -> Result<(), Refusal> {
        let Some(login) = self.login() else { return Ok(()) };
        Box::pin(login.ready()).await.map_err(|cause| {
            Refusal::new(Class::Auth, format!("could not sign in to provider `{}`: {cause}", self.provider.name))
        })?;
        self.refresh_key();
        Ok(())
    }

    /// Signs in again after the provider has rejected the credentials. Returns whether there are others to try.
    pub async fn renew_login(&self) -> bool {
        let Some((login, rejected)) = self.login().zip(self.credentials.as_ref()) else { return false };
        login.renew(rejected).await
    }

    /// `on_connected` is called just before the provider can first see the request.
    pub async fn send(&self, body: Payload, on_connected: impl FnMut()) -> Result<Response<Download>, SendError> {
        let mut request = self.request(body);
        if let Some(location) = &self.provider.location {
            let not_sent = |error: BoxError| SendError::NotSent { cause: error.to_string(), permanent: true };
            request = self.cloud_request(request, location).map_err(not_sent)?;
        }
        self.origin.send(request, on_connected).await
    }

    fn cloud_request(&self, request: Request<Payload>, location: &Location) -> Result<Request<Payload>, BoxError> {
        let (mut head, Payload::Whole(body)) = request.into_parts() else {
            return Err("a request to a cloud cannot be streamed".into());
        };
        let (operation, is_bedrock) = (self.operation, self.provider.kind == Kind::Bedrock);
        let (path, body): (String, Bytes) = match operation {
            Operation::Counted(_) | Operation::Free if is_bedrock => (head.uri.to_string(), body),
            Operation::Counted(_) | Operation::Free => {
                (format!("/v1beta1/{}{}", location.vertex_path(), head.uri), body)
            }
            _ if is_bedrock => bedrock::request(operation, &self.model, &mut head.headers, &body)?,
            _ => vertex::request(operation, &location.vertex_path(), &self.model, (&head.uri, &head.headers), &body)?,
        };
        if !is_bedrock && self.tier == Tier::Flex {
            head.headers.insert("x-vertex-ai-llm-shared-request-type", HeaderValue::from_static("flex"));
        }
        head.uri = [self.provider.base.path(), &path].concat().try_into()?;
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        if let Some(Credentials::Aws(keys)) = self.credentials.as_deref() {
            aws::sign(&mut head, &body, keys, &location.region)?;
        }
        Ok(Request::from_parts(head, Payload::Whole(body)))
    }
}
