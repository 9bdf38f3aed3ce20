//! The values that flags and config keys take, each with one parser for both.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use ipnet::IpNet;
use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use serde::{Serialize, Serializer};
use tercet_fabric::{Address, HostPort};
use tercet_store::StoreKind;

const NAME_BYTES_MAX: usize = 128;
/// What a `cpu_set_t` can hold.
const CPUS_MAX: usize = 1024;

/// Takes a TOML string, a number or a list of numbers as the text that the flag would have.
struct AsText;

impl<'de> Visitor<'de> for AsText {
    type Value = String;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_u64<E>(self, number: u64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<String, A::Error> {
        let numbers = std::iter::from_fn(|| items.next_element::<i64>().transpose());
        let numbers = numbers.map(|number| number.map(|number| number.to_string()));
        Ok(numbers.collect::<Result<Vec<_>, _>>()?.join(","))
    }
}

macro_rules! deserialize_from_text {
    ($($method:ident: $($name:ty),+;)+) => {$($(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $method(input)?.parse().map_err(de::Error::custom)
            }
        }
    )+)+};
}

fn string<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    String::deserialize(input)
}

fn string_or_numbers<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    input.deserialize_any(AsText)
}

deserialize_from_text! {
    string: VolumeName, Span, Poll, Store, ListenAddress, ReplicaAddress, NbdAddress, Network;
    string: MetricsAddress, EtcdAddress;
    string_or_numbers: Size, Rate, Cores;
}

/// Any text that can be part of a file's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct VolumeName(String);

impl VolumeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VolumeName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !(1..=NAME_BYTES_MAX).contains(&text.len()) {
            Err(format!("a volume's name has 1 to {NAME_BYTES_MAX} bytes, not {}", text.len()))
        } else if text.starts_with('.') || text.contains(|c: char| c == '/' || c.is_control()) {
            Err(format!(
                "the volume name {text:?} starts with a dot, or has a slash or a control character"
            ))
        } else {
            Ok(Self(text.into()))
        }
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Bytes. A lone K, M, G or T is binary, as it is to qemu-img and fio; KB, MB and so on are decimal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let binary =
            if text.ends_with(['K', 'k', 'M', 'm', 'G', 'g', 'T', 't']) { "iB" } else { "" };
        let size = format!("{text}{binary}").parse::<ByteSize>();
        size.map(|size| Self(size.0))
            .map_err(|_| format!("{text:?} is not a size such as 512MiB or 10G"))
    }
}

impl fmt::Display for Size {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize(self.0).fmt(formatter)
    }
}

/// Bytes a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Rate(u64);

impl Rate {
    /// Below it, a repair would seem to hang.
    const MIN: u64 = 1 << 20;
    const MAX: u64 = 1 << 40;

    pub fn bytes_per_second(self) -> u64 {
        self.0
    }
}

impl Default for Rate {
    fn default() -> Self {
        Self(512 << 20)
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Size(bytes) = text.trim().strip_suffix("/s").unwrap_or(text).parse()?;
        (Self::MIN..=Self::MAX).contains(&bytes).then_some(Self(bytes)).ok_or_else(|| {
            format!(
                "a rate is from {} to {} a second, not {text}",
                Size(Self::MIN),
                Size(Self::MAX)
            )
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let span = humantime::parse_duration(text);
        span.map(Self)
            .map_err(|cause| format!("{text:?} is not a time such as 200us or 30s: {cause}"))
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(&humantime::format_duration(self.0))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cores {
    /// One unpinned core.
    Any,
    /// One core on each of these CPUs.
    Cpus(Vec<usize>),
}

impl FromStr for Cores {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "any" {
            return Ok(Self::Any);
        }
        let cpu = |number: &str| number.trim().parse().ok().filter(|&cpu: &usize| cpu < CPUS_MAX);
        let mut cpus = Vec::new();
        for item in text.split(',') {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            let range = cpu(first).zip(cpu(last)).filter(|(first, last)| first <= last);
            let (first, last) = range.ok_or_else(|| {
                format!(
                    "{text:?} is neither \"any\" nor a list of CPUs below {CPUS_MAX}, such as 2,4-7"
                )
            })?;
            for cpu in first..=last {
                if cpus.contains(&cpu) {
                    return Err(format!("CPU {cpu} is listed twice"));
                }
                cpus.push(cpu);
            }
        }
        Ok(Self::Cpus(cpus))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Poll {
    Busy,
    #[default]
    Adaptive,
}

impl FromStr for Poll {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "busy" => Ok(Self::Busy),
            "adaptive" => Ok(Self::Adaptive),
            _ => Err(format!("{text:?} is neither busy nor adaptive")),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Store(pub StoreKind);

impl FromStr for Store {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let kind = StoreKind::ALL.into_iter().find(|kind| kind.name() == text);
        kind.map(Self).ok_or_else(|| format!("{text:?} is none of auto, uring, mmap and threads"))
    }
}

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
    /// The same for every process, wherever it was started.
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
pub struct MetricsAddress(pub HostPort);

impl FromStr for MetricsAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

/// `HOST:PORT`, or the URL that etcd's own tools take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdAddress(pub HostPort);

impl FromStr for EtcdAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.starts_with("https://") {
            return Err(
                "tercet speaks no TLS to etcd; give a local `etcd grpc-proxy` instead".into()
            );
        }
        text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/').parse().map(Self)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_mean_what_they_mean_to_other_disk_tools() {
        for (text, bytes) in [
            ("4096", 4096),
            ("10G", 10 << 30),
            ("10 GiB", 10 << 30),
            ("256m", 256 << 20),
            ("1.5GiB", 3 << 29),
            ("10GB", 10_000_000_000),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
        for text in ["", "G", "-1G", "ten", "1,5G", "1 000"] {
            assert!(text.parse::<Size>().unwrap_err().contains("not a size"), "{text}");
        }
    }

    #[test]
    fn cpu_lists() {
        assert_eq!("0, 2-4".parse(), Ok(Cores::Cpus(vec![0, 2, 3, 4])));
        for text in ["", "1,1", "3-1", "0-99999999999", "all"] {
            text.parse::<Cores>().unwrap_err();
        }
    }

    #[test]
    fn a_name_cannot_leave_its_directory() {
        for text in ["", "..", "../x", "a/b", "a\nb", "a\0", &"x".repeat(129)] {
            text.parse::<VolumeName>().unwrap_err();
        }
        assert_eq!("données \"$1\"".parse::<VolumeName>().unwrap().as_str(), "données \"$1\"");
    }
}
