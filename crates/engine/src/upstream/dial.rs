//! Opens connections: TCP, a tunnel through an HTTP or SOCKS5 proxy, and TLS verified by the system's root certificates.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::proxy::matcher::Matcher;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use tower_service::Service;

use crate::BoxError;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

pub type Dialing<'a> = Pin<Box<dyn Future<Output = Result<Box<dyn Io>, BoxError>> + Send + 'a>>;

/// A way to reach an origin. Simulations supply one that stays in memory.
pub trait Dial: Send + Sync {
    fn dial<'a>(&'a self, origin: &'a Uri) -> Dialing<'a>;
}

pub struct Network {
    tcp: HttpConnector,
    proxies: Matcher,
    /// Built on first use: loading the system's root certificates is slow, and a local provider never needs them.
    tls: OnceLock<Result<TlsConnector, rustls::Error>>,
}

impl Network {
    pub fn from_env() -> Network {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        // A model can think for minutes, and routers drop connections that stay quiet for that long.
        tcp.set_keepalive(Some(Duration::from_secs(30)));
        Network { tcp, proxies: Matcher::from_env(), tls: OnceLock::new() }
    }

    async fn open(&self, origin: &Uri) -> Result<Box<dyn Io>, BoxError> {
        if origin.scheme() != Some(&Scheme::HTTPS) {
            return Ok(Box::new(self.tcp.clone().call(origin.clone()).await?.into_inner()));
        }
        let tcp = match self.proxies.intercept(origin) {
            None => self.tcp.clone().call(origin.clone()).await?,
            Some(proxy) if proxy.uri().scheme() == Some(&Scheme::HTTP) => {
                let mut tunnel = Tunnel::new(proxy.uri().clone(), self.tcp.clone());
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                tunnel.call(origin.clone()).await?
            }
            Some(proxy) if matches!(proxy.uri().scheme_str(), Some("socks5" | "socks5h")) => {
                let mut tunnel = SocksV5::new(proxy.uri().clone(), self.tcp.clone());
                if let Some((user, password)) = proxy.raw_auth() {
                    tunnel = tunnel.with_auth(user.into(), password.into());
                }
                tunnel.call(origin.clone()).await?
            }
            Some(_) => return Err("the proxy in HTTPS_PROXY or ALL_PROXY must be http:// or socks5://".into()),
        };
        let name = ServerName::try_from(origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned())?;
        Ok(Box::new(self.tls.get_or_init(tls_connector).clone()?.connect(name, tcp.into_inner()).await?))
    }
}

fn tls_connector() -> Result<TlsConnector, rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config).into())
}

impl Dial for Network {
    fn dial<'a>(&'a self, origin: &'a Uri) -> Dialing<'a> {
        Box::pin(self.open(origin))
    }
}

pub(super) fn is_certificate_rejected(error: &BoxError) -> bool {
    let cause = error.downcast_ref::<std::io::Error>().and_then(|error| error.get_ref());
    matches!(cause.and_then(|cause| cause.downcast_ref()), Some(rustls::Error::InvalidCertificate(_)))
}
