//! The URL of a Postgres database, read as `psql` reads it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::tls::Verification;
use crate::Error;

const DEFAULT_PORT: u16 = 5432;

/// Its `Display` leaves out the password.
#[derive(Clone)]
pub struct PostgresUrl {
    pub(super) config: Box<Config>,
    pub(super) verification: Verification,
}

impl PostgresUrl {
    /// If the URL has no password, `PGPASSWORD` is used. An error never quotes the URL.
    pub fn parse(url: &str) -> Result<PostgresUrl, Error> {
        let invalid = |problem: &str| Error::invalid("postgres", problem);
        // SQLAlchemy's URLs name a driver, as in `postgresql+asyncpg://`.
        let is_postgres =
            |(scheme, _): &(&str, &str)| matches!(scheme.split('+').next(), Some("postgres" | "postgresql"));
        let (_, rest) = url
            .trim()
            .split_once("://")
            .filter(is_postgres)
            .ok_or_else(|| invalid("must be a URL such as postgresql://user:password@host:5432/database"))?;
        // Otherwise a part of the password would be taken for the host, and shown in errors.
        if rest.rsplit_once('@').is_some_and(|(user, _)| user.contains(['@', '/', '?'])) {
            return Err(invalid("has an @, / or ? out of place; in a user name or password, write %40, %2F or %3F"));
        }
        let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (mut mode, mut roots, mut other_options) = ("prefer", None, Vec::new());
        for option in query.split('&').filter(|option| !option.is_empty()) {
            match option.split_once('=') {
                Some(("sslmode" | "ssl", value)) => mode = value,
                Some(("sslrootcert", path)) => roots = Some(percent_decode_str(path).decode_utf8_lossy()),
                _ => other_options.push(option),
            }
        }
        let parsed = format!("postgresql://{address}?{}", other_options.join("&")).parse::<Config>();
        let mut config = parsed.map_err(|error| invalid(&super::describe(&error)))?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            return Err(invalid("names no host; for a Unix socket, add ?host=/var/run/postgresql"));
        }

        let file = roots.as_deref().filter(|roots| *roots != "system").map(PathBuf::from);
        let verification = match mode {
            "verify-full" => Verification::Name(file),
            _ if roots.is_some() && file.is_none() => Verification::Name(None),
            "verify-ca" if file.is_none() => {
                return Err(invalid("has sslmode=verify-ca, which needs sslrootcert=FILE"));
            }
            _ => file.map_or(Verification::None, Verification::Issuer),
        };
        config.ssl_mode(match mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" if verification == Verification::None => SslMode::Prefer,
            "allow" | "prefer" | "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err(invalid("must have sslmode disable, prefer, require, verify-ca or verify-full")),
        });
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        if config.get_application_name().is_none() {
            config.application_name("tidegate");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(5));
        }
        // Of several hosts, use the primary.
        if config.get_hosts().len() > 1 {
            config.target_session_attrs(TargetSessionAttrs::ReadWrite);
        }
        Ok(PostgresUrl { config: config.into(), verification })
    }
}

impl fmt::Display for PostgresUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let config = &self.config;
        let host = match config.get_hosts().first() {
            Some(Host::Tcp(name)) if name.contains(':') => format!("[{name}]"),
            Some(Host::Tcp(name)) => name.clone(),
            Some(Host::Unix(folder)) => folder.to_string_lossy().replace('/', "%2F"),
            None => config.get_hostaddrs().first().map(ToString::to_string).unwrap_or_default(),
        };
        let user = config.get_user().map_or(String::new(), |user| format!("{user}@"));
        let port = config.get_ports().first().unwrap_or(&DEFAULT_PORT);
        write!(f, "postgresql://{user}{host}:{port}/{}", config.get_dbname().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_providers_and_frameworks_write_them_are_read_and_shown_without_the_password() {
        for url in [
            "postgres://app:s%40cret@db/shop",
            " postgresql+asyncpg://app:s%40cret@db:5432/shop?ssl=require\n",
            "postgresql://app@db/shop?sslmode=require&channel_binding=require&password=s%40cret",
        ] {
            let url = PostgresUrl::parse(url).unwrap();
            assert_eq!(url.to_string(), "postgresql://app@db:5432/shop");
            assert_eq!(url.config.get_password(), Some(&b"s@cret"[..]));
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_quoting_it() {
        for url in [
            "mysql://app:secret@db/shop",
            "host=db password=secret",
            "postgres://app:a@secret@db/shop",
            "postgres://app:a/secret@db/shop",
            "postgres://app:secret@db:port/shop",
            "postgres://app:secret@db/shop?sslmode=maybe",
            "postgres://app:secret@db/shop?pgbouncer=true",
        ] {
            let error = PostgresUrl::parse(url).err().expect(url).to_string();
            assert!(error.starts_with("`postgres`") && !error.contains("secret"), "{error}");
        }
    }
}
