//! The one block request type that every front end produces.

use crate::{Decider, RequestKind, SnapshotId, SnapshotQuery, Submission};

/// The caller's name for a request. It comes back in exactly one [`Completion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub u64);

impl Tag {
    /// This one and all above it are for the relay's own requests.
    pub const FIRST_RESERVED: Self = Self(u64::MAX << 33);

    pub(crate) fn is_reserved(self) -> bool {
        self.0 >= Self::FIRST_RESERVED.0
    }
}

/// Ranges are whole sectors inside the volume, of at most a chunk, or a region for `Zero`
/// and `Map`.
#[derive(Debug)]
pub enum Request<P> {
    Write {
        offset: u64,
        payload: P,
        fua: bool,
    },
    /// With `punch`, replicas may free the space. Either way the range reads back as zeros.
    Zero {
        offset: u64,
        length: u32,
        punch: bool,
        fua: bool,
    },
    /// `reservation` is held until the data arrives and then dropped, so that writes cannot take
    /// all the memory and leave the answer, and the votes behind it, stuck in a connection.
    Read {
        offset: u64,
        length: u32,
        reservation: P,
    },
    /// A read whose data is a byte for each chunk that the range touches: 0 if the chunk is known to
    /// hold only zeros, and 1 if not. It needs the same room as a read.
    Map {
        offset: u64,
        length: u32,
        reservation: P,
    },
    /// A read whose data is the answer to the query.
    Snapshot {
        query: SnapshotQuery,
        offset: u64,
        length: u32,
        reservation: P,
    },
    /// A read that has no data, and fails with [`RequestError::Miscompare`] unless the range holds
    /// `expected`.
    Compare {
        /// `None` for the live image.
        snapshot: Option<SnapshotId>,
        offset: u64,
        expected: P,
    },
    Flush,
}

impl<P: AsRef<[u8]>> Request<P> {
    /// With its offset and length.
    pub(crate) fn extent(&self) -> (RequestKind, u64, u32) {
        let length_of = |data: &P| data.as_ref().len() as u32;
        match *self {
            Self::Write { offset, ref payload, .. } => {
                (RequestKind::Write, offset, length_of(payload))
            }
            Self::Zero { offset, length, .. } => (RequestKind::Write, offset, length),
            Self::Read { offset, length, .. }
            | Self::Map { offset, length, .. }
            | Self::Snapshot { offset, length, .. } => (RequestKind::Read, offset, length),
            Self::Compare { offset, ref expected, .. } => {
                (RequestKind::Read, offset, length_of(expected))
            }
            Self::Flush => (RequestKind::Flush, 0, 0),
        }
    }
}

/// Why a request failed. A write that failed may still take effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("this relay may not serve the volume")]
    Fenced,
    #[error("the volume had no majority for longer than no_quorum_timeout")]
    NoQuorum,
    #[error("a majority lost power, and with it writes that were answered but not flushed")]
    Lost,
    #[error("another relay has had the volume in the meantime")]
    Superseded,
    #[error("no member has an undamaged copy of this range")]
    BadBlock,
    #[error("the replicas' disks were full for longer than no_quorum_timeout")]
    NoSpace,
    #[error("a disk that the majority needs cannot write this range")]
    Unwritable,
    #[error("the snapshot has been deleted")]
    NoSnapshot,
    #[error("the volume is read-only while it is rolled back, or filled from elsewhere")]
    ReadOnly,
    #[error("the volume is being rolled back or filled, and is not whole yet")]
    NotWhole,
    #[error("an NVMe host's reservation shuts this client out")]
    Reserved,
    #[error("the range does not hold the expected bytes")]
    Miscompare,
}

#[derive(Debug)]
pub struct Completion<P> {
    pub tag: Tag,
    /// The data, for a read.
    pub result: Result<Option<P>, RequestError>,
    pub submission: Submission,
    /// `None` unless a replica's answer has completed it.
    pub decider: Option<Decider>,
}

/// A request that has yet to complete.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Waiter {
    pub tag: Tag,
    pub submission: Submission,
}

impl Waiter {
    pub(crate) fn completion<P>(
        self,
        result: Result<Option<P>, RequestError>,
        decider: Option<Decider>,
    ) -> Completion<P> {
        Completion { tag: self.tag, result, submission: self.submission, decider }
    }

    pub(crate) fn failure<P>(self, error: RequestError) -> Completion<P> {
        self.completion(Err(error), None)
    }
}
