//! What a relay asks of a replica's host once both have proved the secret. It travels as JSON.

pub(crate) mod notes;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::stream::{FuturesUnordered, Stream};
use serde::{Deserialize, Serialize};
use tercet_fabric::{Address, Encryption, Error, Offer, Secrets, dial};
use tercet_protocol::{
    ClusterId, Epoch, Origin, PROTOCOL_VERSION, Rank, Record, ReplicaId, RunId, Seq, VolumeId,
};

use crate::config::{ImageFile, VolumeName};
use crate::support::refusal::ErrorCode;

const UPGRADE_STEP: &str =
    "stop the relay, upgrade and restart all replicas, and then upgrade and start the relay";

/// The first message of a connection to a replica's host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hello {
    protocol: u32,
    pub purpose: notes::Purpose,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ReplicaRequest {
    /// Asks what the host has under the name. Answered by a [`ProbeReply`].
    Probe,
    /// Answered by the same text, so that `doctor` can send large packets both ways.
    Echo(String),
    /// Makes a blank copy. With no members, it makes one that can be added to a volume.
    Create {
        identity: Identity,
        replica: ReplicaId,
        members: Vec<ReplicaId>,
        #[serde(default)]
        is_thick: bool,
    },
    /// Opens the copy and makes room for the size. Answered by [`notes::Opened`].
    Open { identity: Identity, cluster: Option<ClusterId> },
    /// Fails if the copy could never have this size, and changes nothing.
    CheckSize { size_bytes: u64 },
    /// Makes room for the size, so that the copy can grow to it.
    MakeRoom { identity: Identity },
    /// Closes the copy of this volume, and leaves its files.
    Close { id: VolumeId },
    /// Removes the copy of this volume. With `if_unused`, one that a relay has ever served stays.
    Delete { id: VolumeId, if_unused: bool },
    /// Asks which directory the host has, and its free space. Answered by a [`DiskReply`].
    Disk,
    /// Answered by the [`History`] that the copy of this volume has stored.
    History { id: VolumeId },
    /// Removes a former member's copy, if nothing is lost by that. Answered by a [`Verdict`].
    Discard(Box<Discard>),
    /// A step in making this file the image of a copy.
    Import(Box<ImageFile>, ImportStep),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ImportStep {
    /// Fails unless the host could adopt the file, and changes nothing.
    Offer,
    /// Makes a copy that is the volume's only member, and whose image is a second name of the file.
    Adopt { identity: Identity, replica: ReplicaId },
    /// Fails unless the file is on this host, and as the command saw it.
    Check,
    /// Removes the file's first name, once the import has finished.
    Unlink,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct DiskReply {
    /// The id in a registered host's directory. Any other host draws one at each start.
    pub disk: RunId,
    /// The free space that a new copy may use.
    pub usable_bytes: u64,
}

/// How a volume came to its present state, as one member has stored it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct History {
    pub members: Vec<ReplicaId>,
    /// The epoch and the seq of the member's rank.
    rank: (u64, u64),
    /// For each origin: its epoch, its run, and the epoch and seq of its source.
    origins: Vec<(u64, u32, u64, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Discard {
    pub id: VolumeId,
    pub replica: ReplicaId,
    /// That of a current member, in the epoch of the relay that gives the order.
    pub history: History,
    /// The volume's history before the copy left it.
    pub earlier: Option<History>,
    /// The host only gives its verdict.
    pub is_question: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Expendable,
    /// The copy may be the evidence of a fork, for this reason.
    Keep(String),
}

impl DiskReply {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).context("a malformed reply")
    }
}

impl History {
    pub(crate) fn of(Record { members, rank, lineage, .. }: &Record) -> Self {
        let origin = |it: &Origin| (it.epoch.0, it.run, it.rank.epoch.0, it.rank.seq.0);
        Self {
            members: members.to_vec(),
            rank: (rank.epoch.0, rank.seq.0),
            origins: lineage.origins.iter().map(origin).collect(),
        }
    }

    pub(crate) fn rank(&self) -> Rank {
        Rank { epoch: Epoch(self.rank.0), seq: Seq(self.rank.1) }
    }

    pub(crate) fn origins(&self) -> impl Iterator<Item = Origin> {
        self.origins.iter().map(|&(epoch, run, from_epoch, from_seq)| Origin {
            epoch: Epoch(epoch),
            run,
            rank: Rank { epoch: Epoch(from_epoch), seq: Seq(from_seq) },
        })
    }
}

/// What a replica must know of a volume, apart from its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub id: VolumeId,
    pub size_bytes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ProbeReply {
    /// The id of the directory's host. Two addresses that lead to one directory give the same id.
    pub host: RunId,
    /// As in [`DiskReply`].
    pub disk: RunId,
    /// `None` also for a copy that no relay has used yet, since a creation may replace that.
    pub copy: Option<FoundCopy>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FoundCopy {
    pub identity: Identity,
    pub replica: ReplicaId,
    pub cluster: Option<ClusterId>,
}

impl ProbeReply {
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes).context("a malformed reply")
    }

    pub(crate) fn volume(&self) -> Option<VolumeId> {
        self.copy.map(|copy| copy.identity.id)
    }
}

impl Hello {
    pub(crate) fn new(volume: &VolumeName, request: ReplicaRequest) -> Self {
        Self::with(notes::Purpose::Ask { volume: volume.clone(), request })
    }

    pub(crate) fn with(purpose: notes::Purpose) -> Self {
        Self { protocol: PROTOCOL_VERSION, purpose }
    }

    /// A replica of protocol 1 names both versions when it refuses, but not what to do.
    pub(crate) async fn send(
        &self,
        address: &Address,
        secrets: &Secrets,
        encryption: Encryption,
    ) -> Result<Offer, Error> {
        let bytes = serde_json::to_vec(self).expect("plain data");
        dial(address, secrets, encryption, &bytes).await.map_err(|error| match error {
            Error::Rejected(reason)
                if reason.starts_with("wrong version") && !reason.contains(UPGRADE_STEP) =>
            {
                Error::Rejected(format!("{reason}; {UPGRADE_STEP}"))
            }
            error => error,
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        /// The one field that every version has.
        #[derive(Deserialize)]
        struct Versioned {
            protocol: u32,
        }

        let Versioned { protocol } = serde_json::from_slice(bytes)
            .map_err(|_| anyhow!("this is a replica, and only relays may connect to it"))?;
        ensure!(
            protocol == PROTOCOL_VERSION,
            "wrong version: the relay speaks protocol {protocol}, the replica {PROTOCOL_VERSION}; \
             {UPGRADE_STEP}"
        );
        serde_json::from_slice(bytes).context("a malformed request")
    }
}

/// Tells a host that has said no from one that has said nothing, which may yet answer.
pub(crate) fn with_code(error: Error) -> anyhow::Error {
    let is_answer = matches!(error, Error::Rejected(_) | Error::Refused(_));
    (if is_answer { ErrorCode::ReplicaRefused } else { ErrorCode::ReplicaUnreachable }).wrap()(
        error,
    )
}

/// Asks all replicas at once. Each answer comes with its replica, as soon as it is there.
pub(crate) fn survey<'a, A, F: Future>(
    replicas: impl IntoIterator<Item = &'a A>,
    ask: impl Fn(&'a A) -> F,
) -> impl Stream<Item = (&'a A, F::Output)> + Unpin
where
    A: 'a,
{
    let with_replica = |replica| {
        let answer = ask(replica);
        async move { (replica, answer.await) }
    };
    replicas.into_iter().map(with_replica).collect::<FuturesUnordered<_>>()
}
