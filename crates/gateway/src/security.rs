//! The listener's security settings: Tidegate keys and TLS.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_engine::config::{Settings, WatchedFiles};
use tidegate_engine::keys::Keyring;
use tokio_rustls::rustls::ServerConfig;

use crate::tls;

/// The Tidegate keys and the TLS certificate, reloaded when their files change. The default value has no keys and no
/// TLS, so use it only on a loopback address.
#[derive(Default)]
pub struct ListenerSecurity {
    keys: Option<WatchedFiles<Option<Arc<Keyring>>>>,
    pub(crate) tls: Option<WatchedFiles<ServerConfig>>,
}

impl ListenerSecurity {
    /// Loads the keys and the certificate. If the settings name no keys file, the one in the data directory takes
    /// effect as soon as it exists.
    pub fn from_settings(settings: &Settings) -> Result<ListenerSecurity, String> {
        let is_configured = settings.keys.is_some();
        let watch = |path: PathBuf| {
            let may_be_missing = AtomicBool::new(!is_configured);
            WatchedFiles::open(vec![path.clone()], move || {
                if may_be_missing.load(Relaxed) && path.try_exists().is_ok_and(|exists| !exists) {
                    return Ok(None);
                }
                // Once the file has existed, deleting it must not turn authentication off.
                may_be_missing.store(false, Relaxed);
                Keyring::read(&path).map(|keys| Some(Arc::new(keys)))
            })
        };
        let security = ListenerSecurity {
            keys: settings.keys_file().map(watch).transpose()?,
            tls: settings.tls.as_ref().map(|(chain, key)| tls::open(chain, key)).transpose()?,
        };
        security.check_address(settings.listen).map(|()| security)
    }

    /// Fails if `address` is not loopback and there are no Tidegate keys.
    pub fn check_address(&self, address: SocketAddr) -> Result<(), String> {
        if address.ip().is_loopback() || self.keys().is_some() {
            return Ok(());
        }
        Err(format!(
            "{address} is not a loopback address, and anyone who could reach it could spend your keys; \
             that takes `tidegate serve` with keys, which `tidegate keys create` makes"
        ))
    }

    pub fn keys(&self) -> Option<Arc<Keyring>> {
        Option::clone(&self.keys.as_ref()?.current())
    }

    /// The path of the keys file, if one is in use.
    pub fn keys_file(&self) -> Option<&Path> {
        self.keys().and(self.keys.as_ref()).map(WatchedFiles::path)
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}
