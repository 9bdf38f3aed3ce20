//! The values that say where something listens, and who may connect to it.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Serialize, Serializer};
use tercet_fabric::{Address, HostPort};
use tercet_frontend::nvme::{NQN_BYTES_MAX, TransportKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenAddress(pub Address);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplicaAddress {
    /// A directory that this process keeps itself.
    Local(PathBuf),
    Fabric(Address),
}

impl FromStr for ReplicaAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let starts_address = |rest: &str| {
            ["rdma:", "shm:", "tcp:", "local:"].iter().any(|kind| rest.trim().starts_with(kind))
        };
        if text.split(',').skip(1).any(starts_address) {
            return Err("this is a list; give each replica by itself".into());
        }
        match text.strip_prefix("local:") {
            Some("") => Err("local: needs a directory".into()),
            Some(path) => Ok(Self::Local(path.into())),
            None => text.parse().map(Self::Fabric),
        }
    }
}

impl fmt::Display for ReplicaAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => write!(formatter, "local:{}", path.display()),
            Self::Fabric(address) => address.fmt(formatter),
        }
    }
}

impl Serialize for ReplicaAddress {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl ReplicaAddress {
    /// This address with its path made absolute, so that it means one place to every process.
    #[must_use]
    pub fn absolute(&self) -> Self {
        let absolute = |path: &PathBuf| std::path::absolute(path).unwrap_or_else(|_| path.clone());
        match self {
            Self::Local(path) => Self::Local(absolute(path)),
            Self::Fabric(Address::Shm(path)) => Self::Fabric(Address::Shm(absolute(path))),
            Self::Fabric(_) => self.clone(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HttpAddress(pub HostPort);

impl FromStr for HttpAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NbdAddress {
    Unix(PathBuf),
    Tcp(HostPort),
}

impl FromStr for NbdAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':') {
            Some(("unix", path)) if !path.is_empty() => Ok(Self::Unix(path.into())),
            Some(("tcp", place)) => place.parse().map(Self::Tcp),
            _ => Err(format!("{text:?} is neither unix:PATH nor tcp:HOST:PORT")),
        }
    }
}

impl fmt::Display for NbdAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
            Self::Tcp(place) => write!(formatter, "tcp:{place}"),
        }
    }
}

/// A CIDR block, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network(pub IpNet);

impl FromStr for Network {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        network.map(Self).map_err(|_| format!("{text:?} is not a network such as 192.0.2.0/24"))
    }
}

impl Serialize for Network {
    fn serialize<S: serde::Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NvmeAddress {
    pub(crate) transport: TransportKind,
    pub(crate) place: HostPort,
}

impl NvmeAddress {
    pub(crate) fn to_address(&self) -> Address {
        match self.transport {
            TransportKind::Rdma => Address::Rdma(self.place.clone()),
            TransportKind::Tcp => Address::Tcp(self.place.clone()),
        }
    }
}

impl FromStr for NvmeAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_ours = text.starts_with("rdma:") || text.starts_with("tcp:");
        match is_ours.then(|| text.parse()).transpose()? {
            Some(Address::Rdma(place)) => Ok(Self { transport: TransportKind::Rdma, place }),
            Some(Address::Tcp(place)) => Ok(Self { transport: TransportKind::Tcp, place }),
            _ => Err(format!("{text:?} is neither rdma:HOST:PORT nor tcp:HOST:PORT")),
        }
    }
}

impl fmt::Display for NvmeAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_address().fmt(formatter)
    }
}

/// What an NVMe host calls itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct HostNqn(pub(crate) String);

impl FromStr for HostNqn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Its file ends in a newline.
        let name = text.trim();
        if name.contains(",nqn.") || name.contains(char::is_whitespace) {
            Err(format!("{text:?} looks like a list; give each NQN by itself"))
        } else if !name.starts_with("nqn.") || name.len() > NQN_BYTES_MAX {
            Err(format!(
                "{text:?} is not an NQN, which starts with \"nqn.\" and has at most {NQN_BYTES_MAX} \
                 bytes; a host has its own in /etc/nvme/hostnqn"
            ))
        } else {
            Ok(Self(name.into()))
        }
    }
}
