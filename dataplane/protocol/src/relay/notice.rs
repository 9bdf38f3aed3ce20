//! What the relay decides by itself, and its caller must act on or may log.

use crate::{Epoch, Fault, Mismatch, Rank, ReplicaId, ReservationChange, Violation, VolumeId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Close this link's connection, before making it again.
    HungUp { link: usize, cause: Cause },
    /// A new epoch starts from this link's image.
    Recovered { epoch: Epoch, source: usize, rank: Rank, basis: Basis },
    /// Answered writes are gone. Fail the next flush of each client that is connected now.
    WritesLost,
    /// Another relay came between, so clients may have sent their requests there too. Close them.
    Superseded,
    /// A link is current. `hashed` and `copied` count chunks.
    Repaired { link: usize, hashed: u64, copied: u64, took_sums: bool },
    /// A link has reported this rank, though it had reached a higher one.
    WentBack { link: usize, rank: Rank, reached: Rank },
    /// An inspection found bad blocks.
    Mismatch(Mismatch),
    /// A verification has ended. `partly` counts the chunks that it compared without some member.
    Verified { partly: u64 },
    /// A majority has stored this. Drop the waiting writes of the hosts that it preempts.
    Reserved(Box<ReservationChange>),
}

/// Why the replicas that answered were enough to recover from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Basis {
    /// A member that never joined the source's epoch counts as intact.
    IntactMajority,
    AllMembers,
    /// With `durability = "always"`, power loss takes nothing that was answered.
    AlwaysDurable,
    /// This run served last, and sees all that it answered.
    Witnessed,
    /// A majority lost power, and the grace is over. Unflushed writes may be lost.
    PowerLoss,
    /// An operator accepted the loss of unflushed writes.
    Accepted,
}

/// Why the relay hung up on a replica.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error("it has gone silent")]
    Silent,
    #[error("it kept under half the pace of the majority, and the window was full")]
    Slow,
    #[error("it sends heartbeats, but finishes no I/O; its disk may be hung")]
    Hung,
    #[error(transparent)]
    Fault(Fault),
    #[error(transparent)]
    Violation(Violation),
    #[error("it has promised epoch {} to another relay; if that one is gone and this one does not \
         serve, start it with --takeover", .0.0)]
    Promised(Epoch),
    #[error(
        "it is member {replica}, and so is number {} in the list: one directory is listed twice, \
         or is a copy of the other; list each member once", other + 1
    )]
    DuplicateReplica { replica: ReplicaId, other: usize },
    #[error(
        "it is replica {replica}, but the members are {members}; list a member in its place, or \
         add it as a new one"
    )]
    NotAMember { replica: ReplicaId, members: String },
    #[error("it holds volume {held}, not {wanted}; correct its address")]
    WrongVolume { held: VolumeId, wanted: VolumeId },
    #[error("it has {held} bytes, and could not grow to the volume's {wanted}")]
    Size { held: u64, wanted: u64 },
    #[error(
        "its history has forked from the volume's: it holds flushed writes, up to {0}, that the \
         other members lost when one went back in time; it is left as it is, so save its image, \
         and then replace it"
    )]
    Fork(Rank),
    #[error("this relay is fenced")]
    Fenced,
}
