//! `host:port` addresses, checked and compared without asking DNS.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Address {
    pub host: Host,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Host {
    /// `0.0.0.0` or `::`.
    Any,
    Ip(IpAddr),
    Name(String),
}

impl Address {
    pub fn parse(text: &str) -> Option<Address> {
        let (host, port) = match text.parse::<SocketAddr>() {
            Ok(socket) if socket.ip().is_unspecified() => (Host::Any, socket.port()),
            Ok(socket) => (Host::Ip(socket.ip()), socket.port()),
            Err(_) => {
                let (name, port) = text.rsplit_once(':')?;
                (Host::named(name)?, port.parse().ok()?)
            }
        };
        (port != 0).then_some(Address { host, port })
    }
}

impl Host {
    pub const LOCALHOST: Host = Host::Ip(IpAddr::V4(std::net::Ipv4Addr::LOCALHOST));

    fn named(name: &str) -> Option<Host> {
        if name.eq_ignore_ascii_case("localhost") {
            return Some(Host::LOCALHOST);
        }
        let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'));
        // Digits and dots alone are a mistyped IP address.
        let worded = name.contains(|c: char| c.is_ascii_alphabetic());
        (plain && worded).then(|| Host::Name(name.to_ascii_lowercase()))
    }

    /// Whether this means a different machine on every machine.
    pub fn is_local(&self) -> bool {
        match self {
            Host::Any => true,
            Host::Ip(ip) => ip.is_loopback(),
            Host::Name(_) => false,
        }
    }
}
