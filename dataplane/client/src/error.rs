//! Why a call or a request failed.

/// Why a call or a request failed. A write that failed may still take effect.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(clippy::error_impl_error, reason = "the crate's one error type")]
#[non_exhaustive]
pub enum Error {
    /// An address, a range or a size is not allowed. Nothing was done.
    #[error("{0}")]
    Invalid(String),
    /// No relay took the client. The text gives each address's reason.
    #[error("no relay serves the volume: {0}")]
    Unreachable(String),
    /// The relay had no majority for longer than its `no_quorum_timeout`.
    #[error("the volume has no majority of replicas")]
    NoQuorum,
    /// From a flush or a FUA write. A majority of the replicas lost power, so writes that completed
    /// since the last flush that succeeded may be gone.
    #[error("a majority of the replicas lost power, and writes that were not flushed may be lost")]
    WritesLost,
    /// This process or its RDMA card could not supply something, such as locked memory.
    #[error("{0}")]
    Resources(String),
}

impl Error {
    pub(crate) fn resources(cause: impl ToString) -> Self {
        Self::Resources(cause.to_string())
    }
}
