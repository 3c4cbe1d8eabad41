//! Loads the gateway's TLS certificate and private key.

use std::path::Path;
use std::sync::Arc;

use tidegate_engine::config::WatchedFiles;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

fn load_config(chain: &Path, key: &Path) -> Result<ServerConfig, String> {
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

pub(crate) fn open(chain: &Path, key: &Path) -> Result<WatchedFiles<ServerConfig>, String> {
    let (chain, key) = (chain.to_owned(), key.to_owned());
    WatchedFiles::open(vec![chain.clone(), key.clone()], move || load_config(&chain, &key))
}
