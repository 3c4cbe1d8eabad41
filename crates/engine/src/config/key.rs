//! A provider's API key, or its sign-in to a cloud.

use std::path::PathBuf;
use std::sync::Arc;

use http::{HeaderName, HeaderValue};

use super::{Kind, WatchedFiles, read_text};
use crate::hash::short_hash;
use crate::identity::identity_hash;
use crate::login::{Login, Source};

/// The header that carries an API key. Its value is marked sensitive, so that `Debug` hides it.
type Header = (HeaderName, HeaderValue);

#[derive(Clone, Debug)]
enum Secret {
    Fixed(Header),
    InFile(Arc<WatchedFiles<Header>>),
    Login(Arc<Login>),
}

#[derive(Clone, Debug)]
pub struct Key {
    /// The variable or file that the key comes from, for display.
    pub source: String,
    /// Identifies the key's quota. A key from a file is identified by the path, so that counters survive a rotation.
    pub(crate) identity: u64,
    secret: Secret,
}

/// `None` if the secret holds a line break or control character.
fn header(kind: Kind, secret: &str) -> Option<Header> {
    let is_entra_token = secret.starts_with("eyJ");
    let is_google_key = secret.starts_with("AIza") || secret.starts_with("AQ.");
    let (name, scheme) = match kind {
        Kind::Anthropic => ("x-api-key", ""),
        Kind::Gemini => ("x-goog-api-key", ""),
        Kind::Vertex if is_google_key => ("x-goog-api-key", ""),
        Kind::Azure if !is_entra_token => ("api-key", ""),
        _ => ("authorization", "Bearer "),
    };
    let mut value = HeaderValue::try_from(format!("{scheme}{secret}")).ok()?;
    value.set_sensitive(true);
    Some((HeaderName::from_static(name), value))
}

impl Key {
    /// `None` if the secret is not a valid header value.
    pub fn new(kind: Kind, source: &str, secret: &str) -> Option<Key> {
        let identity = identity_hash(secret.as_bytes());
        Some(Key { source: source.to_owned(), identity, secret: Secret::Fixed(header(kind, secret)?) })
    }

    /// Reads the API key from a file. `configured_path` is the path as written in the configuration. It identifies the
    /// key, since it is the same on every replica.
    pub(super) fn in_file(kind: Kind, configured_path: &str, path: PathBuf) -> Result<Key, String> {
        let (source, paths) = (path.display().to_string(), vec![path.clone()]);
        let load = move || {
            let text = read_text(&path)?;
            let secret = text.trim();
            let is_bare_key = !secret.is_empty() && !secret.trim_end_matches('=').contains(['=', ' ', '"']);
            let header = header(kind, secret).filter(|_| is_bare_key);
            header.ok_or_else(|| format!("{} must hold the key and nothing else", path.display()))
        };
        let secret = Secret::InFile(Arc::new(WatchedFiles::open(paths, load)?));
        Ok(Key { source, identity: short_hash([b"file", configured_path.as_bytes()]), secret })
    }

    /// `account` identifies the quota, in the same way on every replica.
    pub(super) fn signing_in(source: Source, description: &str, account: &str) -> Key {
        let secret = Secret::Login(Arc::new(Login::new(source)));
        Key { source: description.to_owned(), identity: short_hash([b"login", account.as_bytes()]), secret }
    }

    pub(crate) fn rotates(&self) -> bool {
        !matches!(self.secret, Secret::Fixed(_))
    }

    pub(crate) fn login(&self) -> Option<&Login> {
        if let Secret::Login(login) = &self.secret { Some(login) } else { None }
    }

    /// `None` for a sign-in.
    pub(crate) fn header(&self) -> Option<Header> {
        match &self.secret {
            Secret::Fixed(header) => Some(header.clone()),
            Secret::InFile(file) => Some(Header::clone(&file.current())),
            Secret::Login(_) => None,
        }
    }
}
