//! Turns a subscription's connection string into a URL.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// The others name files on the subscriber's host, or only tune the connection.
const KEPT: [&str; 3] = ["sslmode", "sslrootcert", "channel_binding"];

/// `None` if it is malformed, or leaves the host or the user to the subscriber's environment.
pub(super) fn url(conninfo: &str) -> Option<String> {
    if conninfo.starts_with("postgres://") || conninfo.starts_with("postgresql://") {
        return Some(conninfo.to_owned());
    }
    let pairs = pairs(conninfo)?;
    let raw = |key: &str| pairs.get(key).filter(|value| !value.is_empty());
    let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
    let value = |key: &str| raw(key).map(|value| encode(value));
    let ports = raw("port").map_or("5432", String::as_str).split(',').cycle();
    let address = |(host, port): (&str, &str)| match host.contains(':') {
        true => format!("[{host}]:{}", encode(port)),
        false => format!("{}:{}", encode(host), encode(port)),
    };
    let hosts: Vec<String> =
        raw("hostaddr").or(raw("host"))?.split(',').zip(ports).map(address).collect();
    let user = value("user")?;
    let password = value("password").map(|password| format!(":{password}")).unwrap_or_default();
    let database = value("dbname").unwrap_or(user.clone());
    let query =
        KEPT.iter().filter_map(|key| Some(format!("{key}={}", value(key)?))).collect::<Vec<_>>();
    let query = if query.is_empty() { String::new() } else { format!("?{}", query.join("&")) };
    Some(format!("postgres://{user}{password}@{}/{database}{query}", hosts.join(",")))
}

/// `key = value` and `key = 'a value'`, with `\` before a character that is to be taken as it is.
fn pairs(mut text: &str) -> Option<BTreeMap<&str, String>> {
    let mut pairs = BTreeMap::new();
    while !text.trim().is_empty() {
        let (key, rest) = text.split_once('=')?;
        let rest = rest.trim_start();
        let quoted = rest.strip_prefix('\'');
        let (mut chars, mut value) = (quoted.unwrap_or(rest).chars(), String::new());
        loop {
            match (chars.next(), quoted) {
                (None, Some(_)) => return None,
                (None, None) | (Some('\''), Some(_)) => break,
                (Some(c), None) if c.is_whitespace() => break,
                (Some('\\'), _) => value.extend(chars.next()),
                (Some(c), _) => value.push(c),
            }
        }
        pairs.insert(key.trim(), value);
        text = chars.as_str();
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use super::url;

    #[test]
    fn values_are_unquoted_and_encoded() {
        let conninfo = r"host=a,::1 port = 7 user=u password='p \'${x}' dbname=my\ shop sslmode=require keepalives=1";
        let expected = "postgres://u:p%20%27%24%7Bx%7D@a:7,[::1]:7/my%20shop?sslmode=require";
        assert_eq!(url(conninfo).unwrap(), expected);
        assert_eq!(url("host=/run user=u").unwrap(), "postgres://u@%2Frun:5432/u");
    }

    #[test]
    fn what_cannot_be_followed_gives_no_url() {
        for conninfo in ["service=shop", "host=a", "host=a user='u", "host=a user"] {
            assert_eq!(url(conninfo), None);
        }
    }
}
