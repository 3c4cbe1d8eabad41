//! The listener's security settings: Tidegate keys and TLS.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tidegate_engine::config::{Settings, WatchedFiles};
use tidegate_engine::keys::Keyring;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// The Tidegate keys and the TLS certificate, reloaded when their files change. The default value has no keys and no
/// TLS, so use it only on a loopback address.
#[derive(Default)]
pub struct ListenerSecurity {
    keys: Option<WatchedFiles<Option<Arc<Keyring>>>>,
    pub(crate) tls: Option<WatchedFiles<ServerConfig>>,
}

fn load_tls_config(chain: &Path, key: &Path) -> Result<ServerConfig, String> {
    let certificates = CertificateDer::pem_file_iter(chain).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let certificates = certificates.map_err(|error| format!("tls_cert {}: {error}", chain.display()))?;
    // The parser's error is dropped, because it can quote a line of the private key.
    let private_key = PrivateKeyDer::from_pem_file(key)
        .map_err(|_| format!("tls_key {}: cannot read an unencrypted private key in PEM from it", key.display()))?;
    let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let config = builder
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(certificates, private_key));
    let mut config = config.map_err(|error| format!("tls_cert {} with its key: {error}", chain.display()))?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

impl ListenerSecurity {
    /// Loads the keys and the certificate. If the settings name no keys file, the one in the data directory takes
    /// effect as soon as it exists.
    pub fn from_settings(settings: &Settings) -> Result<ListenerSecurity, String> {
        let is_configured = settings.keys.is_some();
        let watch_keys = |path: PathBuf| {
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
        let watch_tls = |(chain, key): (PathBuf, PathBuf)| {
            WatchedFiles::open(vec![chain.clone(), key.clone()], move || load_tls_config(&chain, &key))
        };
        let keys = settings.keys_file().map(watch_keys).transpose()?;
        let security = ListenerSecurity { keys, tls: settings.tls.clone().map(watch_tls).transpose()? };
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

    pub fn keys_file(&self) -> Option<&Path> {
        self.keys().and(self.keys.as_ref()).map(WatchedFiles::path)
    }

    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "https" } else { "http" }
    }
}
