//! Downloads a model's files from Hugging Face or a mirror of it.
//!
//! The `hf-hub` crate is not used: it always builds `reqwest` and the Xet client, and it has no SHA-256 check.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use aws_lc_rs::digest::{SHA256, digest};
use tempfile::NamedTempFile;
use ureq::tls::{Certificate, TlsConfig};
use ureq::{Agent, Proxy};

use crate::error::Cause;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The timeout applies to each read, not to the whole file, so that a slow download still finishes.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct HubFile<'a> {
    pub name: &'a str,
    pub revision: &'a str,
    pub sha256: Option<&'a str>,
}

impl HubFile<'_> {
    /// Whether the file at `path` has the expected SHA-256. Also true if none is expected.
    pub fn checksum_matches(&self, path: &Path) -> io::Result<bool> {
        self.sha256.map_or(Ok(true), |sum| Ok(const_hex::encode(digest(&SHA256, &fs::read(path)?)) == sum))
    }
}

pub(crate) struct Hub {
    agent: Agent,
    endpoint: String,
}

impl Hub {
    pub fn from_env() -> Self {
        let endpoint = env::var("HF_ENDPOINT").ok().filter(|endpoint| !endpoint.is_empty());
        Self::new(endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT), Proxy::try_from_env(), READ_TIMEOUT)
    }

    fn new(endpoint: &str, proxy: Option<Proxy>, read_timeout: Duration) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(proxy)
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(read_timeout))
            .build();
        Self { agent: config.into(), endpoint: endpoint.trim_end_matches('/').into() }
    }

    /// Downloads one file of `model` (`owner/name`) into `folder`. Discards a file with the wrong SHA-256.
    pub fn download(&self, model: &str, hub_file: &HubFile, folder: &Path) -> Result<(), Cause> {
        let HubFile { name, revision, sha256 } = hub_file;
        let url = format!("{}/{model}/resolve/{revision}/{name}", self.endpoint);
        let response = self.agent.get(url).call()?;
        // Other successes, such as 204 and 206, do not carry the whole file.
        if response.status() != 200 {
            return Err(ureq::Error::StatusCode(response.status().as_u16()).into());
        }
        fs::create_dir_all(folder)?;
        // Download to a temporary file first, so that a partial download is never mistaken for a cached file.
        let mut partial = NamedTempFile::new_in(folder)?;
        io::copy(&mut response.into_body().into_reader(), &mut partial)?;
        if !hub_file.checksum_matches(partial.path())? {
            return Err(format!("what was downloaded does not have the SHA-256 {}", sha256.unwrap_or_default()).into());
        }
        partial.as_file().sync_all()?;
        partial.persist(folder.join(name)).map_err(|failure| failure.error)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use super::*;

    const CONFIG: HubFile = HubFile {
        name: "config.json",
        revision: "abc",
        sha256: Some("44136fa355b3678a1146ad16f7e8649e94fb4fc21fe77e8310c060f61caaff8a"),
    };

    /// A mock Hugging Face server. It replies with `response(request_line)`, and then disconnects unless it `stalls`.
    fn mock(stalls: bool, response: impl Fn(&str) -> &'static str + Send + 'static) -> Hub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        thread::spawn(move || {
            for mut stream in listener.incoming().map(Result::unwrap) {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                stream.write_all(response(&head[0]).as_bytes()).unwrap();
                if stalls {
                    let _ = io::copy(&mut stream, &mut io::sink());
                }
            }
        });
        Hub::new(&endpoint, None, if stalls { Duration::from_millis(100) } else { READ_TIMEOUT })
    }

    #[test]
    fn a_download_follows_redirects() {
        let hub = mock(false, |request| match request {
            "GET /owner/model/resolve/abc/config.json HTTP/1.1" => {
                "HTTP/1.1 307 Moved\r\nconnection: close\r\nlocation: /blob\r\ncontent-length: 0\r\n\r\n"
            }
            "GET /blob HTTP/1.1" => "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}",
            other => panic!("unexpected request: {other}"),
        });
        let cache = tempfile::tempdir().unwrap();
        let folder = cache.path().join("new");
        hub.download("owner/model", &CONFIG, &folder).unwrap();
        assert_eq!(fs::read_to_string(folder.join("config.json")).unwrap(), "{}");
        assert_eq!(fs::read_dir(folder).unwrap().count(), 1);
    }

    #[test]
    fn a_failed_download_leaves_no_file() {
        let cut_short = "HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{}";
        for (stalls, response, expected_error) in [
            (false, "HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n", "404"),
            (false, "HTTP/1.1 204 No Content\r\n\r\n", "204"),
            (false, "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n[]", "SHA-256"),
            (false, cut_short, "disconnected"),
            (true, cut_short, "timeout"),
            (true, "", "timeout"),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let hub = mock(stalls, move |_| response);
            let error = hub.download("owner/model", &CONFIG, folder.path()).unwrap_err();
            assert!(error.to_string().contains(expected_error), "{error}");
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        }
    }
}
