//! Connection settings for Temporal, and opening tasks on it.

use std::sync::Arc;
use std::time::Duration;

use temporalio_client::{Client, ClientOptions, Connection, ConnectionOptions};
use temporalio_common::envconfig::{ClientConfigTLS, load_client_config_profile};
use tidegate::Error;
use tidegate::tasks::binding::{TemporalBackend, host};
use tidegate::tasks::{Tasks, TasksBuilder, TasksError};
use tidegate_tasks::temporal::TemporalApi;

use crate::client::SdkClient;
use crate::worker;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The settings of a Temporal cluster. Unset ones, such as the certificates for mutual TLS, come from Temporal's own
/// `TEMPORAL_` variables and `temporal.toml`.
#[derive(Clone)]
pub struct Temporal {
    address: String,
    namespace: Option<String>,
    api_key: Option<String>,
    tls: Option<bool>,
}

impl Temporal {
    /// `address` is `host:port`.
    pub fn at(address: &str) -> Temporal {
        Temporal { address: address.trim().into(), namespace: None, api_key: None, tls: None }
    }

    /// Sets the namespace, which is `default` otherwise.
    pub fn namespace(self, name: &str) -> Temporal {
        Temporal { namespace: Some(name.into()), ..self }
    }

    /// Sets the key for Temporal's API, which also turns TLS on.
    pub fn api_key(self, key: &str) -> Temporal {
        Temporal { api_key: Some(key.trim().into()), ..self }
    }

    /// Turns TLS on or off. The system's root certificates are trusted, unless Temporal's settings name others.
    pub fn tls(self, on: bool) -> Temporal {
        Temporal { tls: Some(on), ..self }
    }

    async fn try_connect(&self) -> Result<SdkClient, Box<dyn std::error::Error + Send + Sync>> {
        let mut profile = load_client_config_profile(Default::default(), None).map_err(|error| error.to_string())?;
        let namespace = self.namespace.clone().or(profile.namespace.take()).unwrap_or("default".into());
        profile.address = Some(self.address.clone());
        profile.api_key = self.api_key.clone().or(profile.api_key.take());
        if let Some(on) = self.tls {
            profile.tls.get_or_insert_with(ClientConfigTLS::default).disabled = Some(!on);
        }
        let options = ConnectionOptions::try_from(profile).map_err(|error| error.to_string())?;
        let connection = Connection::connect(options).await?;
        let sdk = SdkClient { client: Client::new(connection, ClientOptions::new(&namespace).build())?, namespace };
        sdk.check_namespace().await?;
        Ok(sdk)
    }

    async fn client(&self) -> Result<SdkClient, TasksError> {
        let connected =
            tokio::time::timeout(CONNECT_TIMEOUT, self.try_connect()).await.unwrap_or(Err("no answer in time".into()));
        connected.map_err(|error| {
            let cause = std::iter::successors(Some(&*error as &dyn std::error::Error), |error| error.source()).last();
            TasksError::Store(format!("cannot use Temporal at {}: {}", self.address, cause.unwrap_or(&*error)))
        })
    }

    #[doc(hidden)]
    pub async fn port(&self) -> Result<Arc<dyn TemporalApi>, TasksError> {
        Ok(Arc::new(self.client().await?))
    }

    /// Use this instead of [`TasksBuilder::open`]. It fails if the cluster is unreachable or lacks the namespace.
    pub async fn open(&self, builder: TasksBuilder) -> Result<Tasks, Error> {
        let ((options, program), sdk) = (builder.into_parts()?, self.client().await?);
        let (client, runtime) = (sdk.client.clone(), tokio::runtime::Handle::current());
        let backend = TemporalBackend::new(&options, program.tasks(), Arc::new(sdk), &self.address)?;
        worker::spawn(client, backend.0.clone(), runtime.clone())?;
        host(backend.0.clone(), program, runtime)?;
        Ok(Tasks::from_backend(Arc::new(backend), options.grace()))
    }
}
