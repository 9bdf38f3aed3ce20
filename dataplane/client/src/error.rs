//! Why a call or a request failed.

/// Why a call or a request failed. A write that failed may still take effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(clippy::error_impl_error, reason = "the crate's one error type")]
#[non_exhaustive]
pub enum Error {
    /// An address, a range or a size is not allowed. Nothing was done.
    #[error("{reason}")]
    #[non_exhaustive]
    Invalid {
        /// What is wrong.
        reason: String,
    },
    /// No relay can be reached that serves the volume at present. Trying again may help.
    #[error("no relay serves the volume: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// For each address.
        reason: String,
    },
    /// Every relay turned the client away, as for a wrong secret, version or volume, or a revoked
    /// key. Trying again does not help until something is changed.
    #[error("every relay refuses the client: {reason}")]
    #[non_exhaustive]
    Refused {
        /// For each address.
        reason: String,
    },
    /// The connection ended with this write unanswered, and
    /// [`resend_writes`](crate::Options::resend_writes) is off.
    #[error("the connection ended before the write was answered")]
    Interrupted,
    /// The relay had no majority for longer than its `no_quorum_timeout`.
    #[error("the volume has no majority of replicas")]
    NoQuorum,
    /// A majority of the replicas has lost power, so writes that no flush had covered may be gone,
    /// whichever client made them. The next flush says so, as do flushes and FUA writes in flight.
    #[error("a majority of the replicas lost power, and writes that were not flushed may be lost")]
    WritesLost,
    /// This process or its RDMA card could not supply something, such as locked memory.
    #[error("{reason}")]
    #[non_exhaustive]
    Resources {
        /// What is lacking.
        reason: String,
    },
    /// No replica has an undamaged copy of some block in the range. Other ranges still work, and
    /// so does this one once it is written again. For a write: too few disks would take it.
    #[error("no replica has an undamaged copy of this range, or too few can write it")]
    BadBlock,
    /// The write needs space, and the replicas' disks were full for longer than the relay's
    /// `no_quorum_timeout`.
    #[error("the replicas' disks are full")]
    NoSpace,
    /// The client [is read-only](crate::Client::is_read_only), or the volume has just stopped being
    /// writable. Nothing was done.
    #[error("the volume or snapshot is read-only")]
    ReadOnly,
    /// The snapshot that the client reads has been deleted. No later read works either.
    #[error("the snapshot has been deleted")]
    NoSnapshot,
    /// The volume has just begun to be rolled back or filled from elsewhere.
    #[error("the volume is being rolled back or filled, and holds no whole moment")]
    NotWhole,
    /// The data was damaged between the application and the relay, each time that it was sent.
    #[error("the data was damaged on its way between the client and the relay, again and again")]
    Damaged,
    /// An NVMe host holds a reservation that shuts out all who are not registered, and a native
    /// client cannot register. A request of several pieces may have been done in part.
    #[error("an NVMe host has reserved the volume")]
    Reserved,
}

impl Error {
    pub(crate) fn invalid(reason: impl ToString) -> Self {
        Self::Invalid { reason: reason.to_string() }
    }

    pub(crate) fn unreachable(reason: impl ToString) -> Self {
        Self::Unreachable { reason: reason.to_string() }
    }

    pub(crate) fn resources(reason: impl ToString) -> Self {
        Self::Resources { reason: reason.to_string() }
    }
}
