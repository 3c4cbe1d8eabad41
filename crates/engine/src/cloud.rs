//! Sends a target's request. For a cloud, first signs in, and rewrites and signs the request.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Request, Response};
use tidegate_policy::{Class, Tier};
use tidegate_wire::Operation;
use tidegate_wire::cloud::{bedrock, vertex};

use crate::config::{Kind, Location};
use crate::login::{Credentials, LoginError, aws};
use crate::route::Target;
use crate::upstream::{Download, SendError};
use crate::{BoxError, Payload, Refusal};

impl Target<'_> {
    fn login_failure(&self, error: LoginError) -> String {
        format!("could not sign in to provider `{}`: {}", self.provider.name, error.cause)
    }

    /// Waits only if the provider's sign-in has no valid credentials, and no longer than `max_wait` seconds or than for
    /// a connection. Fails only if the sign-in is refused: if its service is down, `send` fails, and can be retried.
    pub async fn sign_in(&mut self, max_wait: f64) -> Result<(), Refusal> {
        let Some(login) = self.provider.login() else { return Ok(()) };
        let max_wait = Duration::from_secs_f64(max_wait.min(self.origin.connect_timeout.as_secs_f64()));
        match Box::pin(login.ready(max_wait)).await {
            Err(error) if !error.is_transient => return Err(Refusal::new(Class::Auth, self.login_failure(error))),
            _ => self.refresh_key(),
        }
        Ok(())
    }

    /// Signs in again after the provider has rejected the credentials. Returns whether there are others to try.
    pub async fn renew_login(&self) -> bool {
        let Some((login, rejected)) = self.provider.login().zip(self.credentials.as_ref()) else { return false };
        login.renew(rejected).await
    }

    /// `on_connected` is called just before the provider can first see the request.
    pub async fn send(&self, body: Payload, on_connected: impl FnMut()) -> Result<Response<Download>, SendError> {
        if let Some(login) = self.provider.login().filter(|_| self.credentials.is_none()) {
            return Err(SendError::NotSent { cause: self.login_failure(login.error()), permanent: false });
        }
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
