//! The keys of one cluster in etcd, and their values.

use std::fmt;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tercet_protocol::{ClusterId, RunId, VolumeId};

use super::NvmePorts;
use crate::catalog::{Generation, HostRecord, Presence, VolumeRecord, version_1};
use crate::config::VolumeName;
use crate::status::ClusterView;

const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Cluster,
    /// Exists for a few seconds after a relay has found etcd empty.
    Settling,
    Relay(RunId),
    Owner(VolumeId),
    Volume(VolumeId),
    /// Changes whenever the catalogue gains a volume whose name has this hash, so that no two relays
    /// can take one name.
    Names(u8),
    /// A command that one relay passes to another, by a random id.
    Command(RunId),
    Answer(RunId),
    /// A replica host's record, and its presence under its lease.
    Host(String),
    Presence(String),
    /// The relay that heals.
    Placer,
    /// Changes whenever a placed volume is created or grows, so that no two relays promise the same room.
    Promises,
    /// A volume in format 1, which the first relay to see it migrates.
    OldVolume(VolumeName),
}

#[derive(Clone, Debug)]
pub(crate) enum Value {
    Cluster(Cluster),
    Settling,
    Relay(RunningRelay),
    Owner(Owner),
    Volume(Rc<VolumeRecord>),
    Names,
    Command(PassedCommand),
    /// The latest line that the command's caller is to get.
    Answer(serde_json::Value),
    Host(Rc<HostRecord>),
    Presence(Rc<Presence>),
    Placer(RunId),
    Promises,
    OldVolume(Rc<version_1::Volume>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cluster {
    /// `None` until the first volume is created or found.
    pub id: Option<ClusterId>,
    pub generation: Generation,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RunningRelay {
    pub name: String,
    pub lease: i64,
    /// For the other relays' NVMe discovery.
    #[serde(default)]
    pub nvme: NvmePorts,
}

/// The relay that is elected for a volume. The key goes with that relay's lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Owner {
    pub relay: RunId,
    pub service: Service,
    /// The relay is asked to finish, and to pass the key on to this one.
    pub successor: Option<RunId>,
    /// The relay that this one has taken the volume from. The volume does not return to it by itself.
    pub predecessor: Option<RunId>,
    /// The volume's health, for `status` on the other relays.
    pub view: Option<ClusterView>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Service {
    Serving,
    Waiting,
    /// The relay cannot start, or reach a majority. A relay that does reach one may take the key.
    Stranded,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PassedCommand {
    pub from: RunId,
    pub to: RunId,
    pub request: serde_json::Value,
    /// Who has given it.
    #[serde(default)]
    pub by: String,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    tercet: u32,
    value: T,
}

impl Owner {
    pub(crate) fn new(relay: RunId) -> Self {
        Self { relay, service: Service::Waiting, successor: None, predecessor: None, view: None }
    }

    /// The relay that has the volume, or is being handed it.
    pub(crate) fn next_relay(&self) -> RunId {
        self.successor.unwrap_or(self.relay)
    }
}

impl fmt::Display for Key {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cluster => write!(formatter, "cluster"),
            Self::Settling => write!(formatter, "settling"),
            Self::Relay(run) => write!(formatter, "relays/{run}"),
            Self::Owner(id) => write!(formatter, "owners/{id}"),
            Self::Volume(id) => write!(formatter, "catalog/{id}"),
            Self::Names(hash) => write!(formatter, "names/{hash}"),
            Self::Command(id) => write!(formatter, "commands/{id}"),
            Self::Answer(id) => write!(formatter, "answers/{id}"),
            Self::Host(name) => write!(formatter, "hosts/{name}/record"),
            Self::Presence(name) => write!(formatter, "hosts/{name}/presence"),
            Self::Placer => write!(formatter, "placer"),
            Self::Promises => write!(formatter, "promises"),
            Self::OldVolume(name) => write!(formatter, "volumes/{name}"),
        }
    }
}

pub(crate) fn hash_of(name: &VolumeName) -> u8 {
    tercet_protocol::checksum(name.as_str().as_bytes()) as u8
}

impl Key {
    /// `text` lacks the cluster's prefix. `None` for a key that is not tercet's.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let key = match text.split_once('/').unwrap_or((text, "")) {
            ("cluster", _) => Self::Cluster,
            ("settling", _) => Self::Settling,
            ("relays", run) => Self::Relay(run.parse().ok()?),
            ("owners", id) => Self::Owner(id.parse().ok()?),
            ("catalog", id) => Self::Volume(id.parse().ok()?),
            ("names", hash) => Self::Names(hash.parse().ok()?),
            ("commands", id) => Self::Command(id.parse().ok()?),
            ("answers", id) => Self::Answer(id.parse().ok()?),
            ("hosts", rest) => match rest.split_once('/')? {
                (name, "record") => Self::Host(name.into()),
                (name, _) => Self::Presence(name.into()),
            },
            ("placer", _) => Self::Placer,
            ("promises", _) => Self::Promises,
            ("volumes", name) => Self::OldVolume(name.parse().ok()?),
            _ => return None,
        };
        (key.to_string() == text).then_some(key)
    }

    pub(crate) fn decode(&self, bytes: &[u8]) -> Result<Value> {
        Ok(match self {
            Self::Cluster => Value::Cluster(decode(bytes, FORMAT_VERSION)?),
            Self::Settling => Value::Settling,
            Self::Relay(_) => Value::Relay(decode(bytes, FORMAT_VERSION)?),
            Self::Owner(_) => Value::Owner(decode(bytes, FORMAT_VERSION)?),
            Self::Volume(id) => {
                let record: VolumeRecord = decode(bytes, FORMAT_VERSION)?;
                ensure!(record.id == *id, "it describes another volume");
                record.check()?;
                Value::Volume(record.into())
            }
            Self::Names(_) => Value::Names,
            Self::Command(_) => Value::Command(decode(bytes, FORMAT_VERSION)?),
            Self::Answer(_) => Value::Answer(decode(bytes, FORMAT_VERSION)?),
            Self::Host(_) => Value::Host(decode(bytes, FORMAT_VERSION)?),
            Self::Presence(_) => Value::Presence(decode(bytes, FORMAT_VERSION)?),
            Self::Placer => Value::Placer(decode(bytes, FORMAT_VERSION)?),
            Self::Promises => Value::Promises,
            Self::OldVolume(name) => {
                let volume: version_1::Volume = decode(bytes, 1)?;
                volume
                    .clone()
                    .migrate(name.clone(), None, 0)
                    .iter()
                    .try_for_each(VolumeRecord::check)?;
                Value::OldVolume(volume.into())
            }
        })
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8], version: u32) -> Result<T> {
    let unknown = "it is damaged, or tercet did not write it";
    let Versioned::<serde_json::Value> { tercet, value } =
        serde_json::from_slice(bytes).context(unknown)?;
    ensure!(
        tercet == version,
        "it has format version {tercet}, and this tercet knows only {version}"
    );
    serde_json::from_value(value).context(unknown)
}

impl Value {
    pub(crate) fn encode(&self) -> Vec<u8> {
        fn encode(value: &impl Serialize) -> Vec<u8> {
            serde_json::to_vec(&Versioned { tercet: FORMAT_VERSION, value }).expect("plain data")
        }

        match self {
            Self::Cluster(cluster) => encode(cluster),
            Self::Settling | Self::Names | Self::Promises => encode(&()),
            Self::Relay(relay) => encode(relay),
            Self::Owner(owner) => encode(owner),
            Self::Volume(record) => encode(record),
            Self::Command(command) => encode(command),
            Self::Answer(line) => encode(line),
            Self::Host(record) => encode(record),
            Self::Presence(presence) => encode(presence),
            Self::Placer(relay) => encode(relay),
            Self::OldVolume(_) => unreachable!("format 1 is only read"),
        }
    }
}
