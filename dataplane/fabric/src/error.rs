//! Why a connection could not be made, or ended.

use std::io;

#[derive(Debug, thiserror::Error)]
#[allow(clippy::error_impl_error, reason = "the crate's one error type")]
pub enum Error {
    #[error("{action}: {cause}")]
    Io { action: &'static str, cause: io::Error },
    #[error("the peer closed the connection")]
    Closed,
    #[error("connecting: no answer within {} s", crate::setup::CONNECT_TIMEOUT.as_secs())]
    Unreachable,
    #[error("it has gone silent")]
    Silent,
    /// Names the step that took too long.
    #[error("{0}: no answer in time")]
    Timeout(&'static str),
    /// The peer turned us away, and gave this reason.
    #[error("rejected: {0}")]
    Rejected(String),
    /// We will not go on, for this reason.
    #[error("{0}")]
    Refused(String),
    #[error("the peer sent {0}")]
    Malformed(&'static str),
    #[error("RDMA: the device was removed")]
    DeviceRemoved,
    #[error("RDMA: {0}")]
    Rdma(String),
}

/// Keeps the kind of an I/O error, such as that a disk is full.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io { cause, .. } => cause,
            error => Self::other(error),
        }
    }
}

pub(crate) trait During<T> {
    /// Names the action that failed. A peer that hung up is not an I/O error.
    fn during(self, action: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T, Error> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

        self.map_err(|cause| match cause.into() {
            cause if matches!(cause.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) => {
                Error::Closed
            }
            cause => Error::Io { action, cause },
        })
    }
}
