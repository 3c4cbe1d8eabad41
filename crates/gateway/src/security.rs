//! Who may come in, and how.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_engine::config::{Settings, WatchedFiles};
use tidegate_engine::keys::Keyring;
use tokio_rustls::rustls::ServerConfig;

use crate::tls;

/// By default it has no keys and no TLS, which is for loopback only.
#[derive(Default)]
pub struct ListenerSecurity {
    keys: Option<WatchedFiles<Option<Arc<Keyring>>>>,
    pub(crate) tls: Option<WatchedFiles<ServerConfig>>,
}

impl ListenerSecurity {
    /// With no file of keys named, the data directory's holds from when it is there.
    pub fn of(settings: &Settings) -> Result<ListenerSecurity, String> {
        let is_named = settings.keys.is_some();
        let watch = |path: PathBuf| {
            let may_lack = AtomicBool::new(!is_named);
            WatchedFiles::open(vec![path.clone()], move || {
                if may_lack.load(Relaxed) && path.try_exists().is_ok_and(|exists| !exists) {
                    return Ok(None);
                }
                // Deleting the file must not open the door again.
                may_lack.store(false, Relaxed);
                Keyring::read(&path).map(|keys| Some(Arc::new(keys)))
            })
        };
        let security = ListenerSecurity {
            keys: settings.keys_file().map(watch).transpose()?,
            tls: settings.tls.as_ref().map(|(chain, key)| tls::open(chain, key)).transpose()?,
        };
        security.check_address(settings.listen).map(|()| security)
    }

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

    /// The file of keys that is in force.
    pub fn keys_file(&self) -> Option<&Path> {
        self.keys().and(self.keys.as_ref()).map(WatchedFiles::path)
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}
