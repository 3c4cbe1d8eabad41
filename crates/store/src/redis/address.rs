//! The address of Redis: one server, a cluster, or a primary found through sentinels.

use std::fmt;
use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use redis::IntoConnectionInfo;

const FORMAT_ERROR: &str = "expected redis://[user:password@]host[:port][/db], rediss:// for TLS, \
                     or redis+sentinel://[user:password@]host:port,host:port/name";

/// `Debug` and `Display` leave the password out.
#[derive(Clone, PartialEq, Eq)]
pub struct RedisAddress {
    scheme: &'static str,
    /// `user:password@`, or empty.
    login: String,
    pub(super) hosts: Vec<String>,
    /// The name by which the sentinels know the primary. If it is set, `hosts` are sentinels.
    pub(super) primary: Option<String>,
    database: String,
}

impl FromStr for RedisAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<RedisAddress, &'static str> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(FORMAT_ERROR)?;
        let (scheme, is_sentinel) = scheme.strip_suffix("+sentinel").map_or((scheme, false), |scheme| (scheme, true));
        let scheme = match scheme {
            "redis" | "valkey" => "redis",
            "rediss" | "valkeys" => "rediss",
            _ => return Err(FORMAT_ERROR),
        };
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        // Generated passwords can hold slashes, and people paste them without escaping.
        let encode = |part: &str| {
            utf8_percent_encode(&percent_decode_str(part).decode_utf8_lossy(), NON_ALPHANUMERIC).to_string()
        };
        let login = match login.split_once(':').unwrap_or(("", login)) {
            ("", "") => String::new(),
            (user, password) => format!("{}:{}@", encode(user), encode(password)),
        };
        let mut parts = rest.trim_end_matches('/').split('/');
        let with_port =
            |host: &str| if is_sentinel && !host.contains(':') { format!("{host}:26379") } else { host.to_owned() };
        let hosts = parts.next().unwrap_or_default().split(',').map(with_port).collect();
        let primary = if is_sentinel { Some(parts.next().ok_or(FORMAT_ERROR)?.to_owned()) } else { None };
        let address =
            RedisAddress { scheme, login, hosts, primary, database: parts.next().unwrap_or_default().to_owned() };
        let valid = address.hosts.iter().all(|host| address.url(host).into_connection_info().is_ok());
        (valid && parts.next().is_none() && !rest.contains(['?', '#'])).then_some(address).ok_or(FORMAT_ERROR)
    }
}

impl RedisAddress {
    pub(super) fn url(&self, host: &str) -> String {
        format!("{}://{}{host}/{}", self.scheme, self.login, self.database)
    }

    /// The sentinel's URL with and without the login, since a sentinel may use the primary's password or none.
    pub(super) fn sentinel_urls(&self, host: &str) -> [String; 2] {
        [&self.login, ""].map(|login| format!("{}://{login}{host}", self.scheme))
    }
}

impl fmt::Display for RedisAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Redis at {}", self.hosts.join(","))?;
        self.primary.as_ref().map_or(Ok(()), |name| write!(f, " (sentinels of {name})"))
    }
}

impl fmt::Debug for RedisAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_needs_no_escaping_and_is_never_displayed() {
        for text in ["rediss://me:p/w@rd@h:1/2", "valkeys://me:p%2Fw%40rd@h:1/2/"] {
            let address: RedisAddress = text.parse().unwrap();
            assert_eq!(
                (address.url("h:1").as_str(), format!("{address:?}").as_str()),
                ("rediss://me:p%2Fw%40rd@h:1/2", "Redis at h:1")
            );
        }
        for text in
            ["localhost:6379", "http://h", "redis://", "redis://h/x", "redis+sentinel://h", "redis://h?password=p"]
        {
            assert!(text.parse::<RedisAddress>().is_err(), "{text}");
        }
    }
}
