//! The URL of a Postgres database, read as `psql` reads it.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::tls::Verification;
use crate::Error;

const DEFAULT_PORT: u16 = 5432;
/// The variables that supply what a URL leaves out.
const VARIABLES: [(&str, &str); 3] =
    [("sslmode", "PGSSLMODE"), ("sslrootcert", "PGSSLROOTCERT"), ("channel_binding", "PGCHANNELBINDING")];

/// Its `Display` leaves out the password.
#[derive(Clone)]
pub struct PostgresUrl {
    pub(super) config: Box<Config>,
    pub(super) verification: Verification,
}

/// `address` is `user@hosts/database`, where each part may be missing.
fn with_default_port(address: &str, port: &str) -> String {
    let start = address.find('@').map_or(0, |at| at + 1);
    let end = address.find('/').unwrap_or(address.len());
    let hosts = address[start..end].split(',').map(|host| match host.contains(':') && !host.ends_with(']') {
        true => host.to_owned(),
        false => format!("{host}:{port}"),
    });
    [&address[..start], &hosts.collect::<Vec<_>>().join(","), &address[end..]].concat()
}

impl PostgresUrl {
    /// What the URL leaves out comes from the `PG` environment variables. An error never quotes the URL.
    pub fn parse(url: &str) -> Result<PostgresUrl, Error> {
        PostgresUrl::parse_with(url, |name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn parse_with(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<PostgresUrl, Error> {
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
        let defaults = VARIABLES.iter().filter_map(|(option, name)| Some((*option, variable(name)?)));
        let given = query.split('&').filter(|option| !option.is_empty()).map(|option| {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            (name, percent_decode_str(value).decode_utf8_lossy().into_owned())
        });
        let (mut mode, mut roots, mut other_options) = ("prefer".to_owned(), None, Vec::new());
        for (name, value) in defaults.chain(given) {
            match name {
                "sslmode" | "ssl" => mode = value,
                "sslrootcert" => roots = Some(value),
                "gssencmode" if value != "require" => {}
                _ => {
                    let name = if name == "keepalives_count" { "keepalives_retries" } else { name };
                    other_options.push(format!("{name}={}", utf8_percent_encode(&value, NON_ALPHANUMERIC)));
                }
            }
        }
        let port = variable("PGPORT").filter(|_| !other_options.iter().any(|option| option.starts_with("port=")));
        let has_hosts = !address.split('/').next().is_some_and(|start| start.is_empty() || start.ends_with('@'));
        let mut address = address.to_owned();
        match port {
            Some(port) if has_hosts => address = with_default_port(&address, &port),
            port => other_options.extend(port.map(|port| format!("port={port}"))),
        }
        let parsed = format!("postgresql://{address}?{}", other_options.join("&")).parse::<Config>();
        let mut config = parsed.map_err(|error| invalid(&super::describe(&error)))?;
        if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
            config.host(
                variable("PGHOST")
                    .ok_or_else(|| invalid("names no host; for a Unix socket, add ?host=/var/run/postgresql"))?,
            );
        }

        let file = roots.as_deref().filter(|roots| *roots != "system").map(PathBuf::from);
        let verification = match &*mode {
            "verify-full" => Verification::Name(file),
            _ if roots.is_some() && file.is_none() => Verification::Name(None),
            "verify-ca" if file.is_none() => {
                return Err(invalid("has sslmode=verify-ca, which needs sslrootcert=FILE"));
            }
            _ => file.map_or(Verification::None, Verification::Issuer),
        };
        config.ssl_mode(match &*mode {
            "disable" => SslMode::Disable,
            "allow" | "prefer" if verification == Verification::None => SslMode::Prefer,
            "allow" | "prefer" | "require" | "verify-ca" | "verify-full" => SslMode::Require,
            _ => return Err(invalid("must have sslmode disable, prefer, require, verify-ca or verify-full")),
        });
        if let (None, Some(password)) = (config.get_password(), variable("PGPASSWORD")) {
            config.password(password);
        }
        if let (None, Some(user)) = (config.get_user(), variable("PGUSER")) {
            config.user(user);
        }
        if let (None, Some(database)) = (config.get_dbname(), variable("PGDATABASE")) {
            config.dbname(database);
        }
        if config.get_application_name().is_none() {
            config.application_name("tidegate");
        }
        if config.get_connect_timeout().is_none() {
            config.connect_timeout(Duration::from_secs(5));
        }
        // Firewalls and load balancers silently drop a connection that is idle for a few minutes.
        let keepalive = config.get_keepalives_idle().min(Duration::from_secs(60));
        config.keepalives_idle(keepalive);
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
    fn variables_supply_only_what_the_url_leaves_out() {
        let variables =
            [("PGSSLMODE", "verify-full"), ("PGUSER", "me"), ("PGHOST", "h"), ("PGPORT", "6432"), ("PGDATABASE", "d")];
        let parse = |url| {
            let variable = |name: &str| Some(variables.iter().find(|(known, _)| *known == name)?.1.to_owned());
            let url = PostgresUrl::parse_with(url, variable).unwrap();
            (url.to_string(), url.verification)
        };
        assert_eq!(parse("postgresql://"), ("postgresql://me@h:6432/d".into(), Verification::Name(None)));
        assert_eq!(parse("postgresql://[::1]/shop").0, "postgresql://me@[::1]:6432/shop");
        let whole = "postgresql://app@db:5432/shop";
        assert_eq!(
            parse("postgresql://app@db:5432/shop?sslmode=disable&keepalives_count=3"),
            (whole.into(), Verification::None)
        );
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
