//! Addresses. The prefix chooses the provider.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use crate::{Error, resolver};

/// A plain value: it can open any number of connections.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    Rdma(HostPort),
    Shm(PathBuf),
    Tcp(HostPort),
}

impl Address {
    pub fn provider(&self) -> &'static str {
        match self {
            Self::Rdma(_) => "rdma",
            Self::Shm(_) => "shm",
            Self::Tcp(_) => "tcp",
        }
    }

    /// The places that it stands for at present, with names resolved. Never empty.
    pub async fn discover(&self) -> Result<Vec<Self>, Error> {
        let (place, provider): (_, fn(HostPort) -> Self) = match self {
            Self::Rdma(place) => (place, Self::Rdma),
            Self::Tcp(place) => (place, Self::Tcp),
            Self::Shm(_) => return Ok(vec![self.clone()]),
        };
        Ok(place.resolve().await?.into_iter().map(|found| provider(found.into())).collect())
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("rdma", _)) if cfg!(not(feature = "verbs")) => {
                Err(format!("{text:?} needs RDMA, but this tercet was built without verbs"))
            }
            Some(("rdma", rest)) => rest.parse().map(Self::Rdma),
            Some(("tcp", rest)) => rest.parse().map(Self::Tcp),
            Some(("shm", path)) if !path.is_empty() => Ok(Self::Shm(path.into())),
            _ => Err(format!("{text:?} is none of rdma:HOST:PORT, shm:PATH and tcp:HOST:PORT")),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rdma(place) => write!(formatter, "rdma:{place}"),
            Self::Shm(path) => write!(formatter, "shm:{}", path.display()),
            Self::Tcp(place) => write!(formatter, "tcp:{place}"),
        }
    }
}

/// A host's name or IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// The socket addresses that it stands for, at least one. While the name servers fail, these are
    /// the last that they gave.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>, Error> {
        let mut found = resolver::SYSTEM.resolve(&self.host).await?;
        found.iter_mut().for_each(|address| address.set_port(self.port));
        Ok(found)
    }
}

impl From<SocketAddr> for HostPort {
    fn from(address: SocketAddr) -> Self {
        let host = match address {
            // A link-local address means nothing without its interface.
            SocketAddr::V6(address) if address.scope_id() != 0 => {
                format!("{}%{}", address.ip(), address.scope_id())
            }
            _ => address.ip().to_string(),
        };
        Self { host, port: address.port() }
    }
}

impl FromStr for HostPort {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = (text.rsplit_once(':'))
            .filter(|(host, _)| !host.is_empty() && !text.ends_with(']'))
            .ok_or_else(|| format!("{text:?} is not HOST:PORT"))?;
        let port = port.parse().map_err(|_| format!("{port:?} is not a port from 0 to 65535"))?;
        match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(host) if host.parse::<Ipv6Addr>().is_ok() => Ok(Self { host: host.into(), port }),
            _ if host.contains([':', '[', ']', '/', ' ']) => Err(format!(
                "{host:?} is not a host; write a name, 192.0.2.1 or, for IPv6, [2001:db8::1]"
            )),
            _ => Ok(Self { host: host.into(), port }),
        }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(formatter, "[{host}]:{port}")
        } else {
            write!(formatter, "{host}:{port}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_print_as_they_were_written() {
        for text in ["tcp:localhost:1", "tcp:[::1]:7400", "tcp:10.0.0.1:0", "shm:a b/c:d.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, cause) in [
            ("10.0.0.1:7400", "none of"),
            ("shm:", "none of"),
            ("tcp:host", "not HOST:PORT"),
            ("tcp:[::1]", "not HOST:PORT"),
            ("tcp::7400", "not HOST:PORT"),
            ("tcp:host:70000", "not a port"),
            ("tcp:::1:7400", "for IPv6"),
            ("tcp://host:7400", "not a host"),
        ] {
            let error = text.parse::<Address>().unwrap_err();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }
}
