//! How a failure or a panic reaches C: as a status, and a text for the calling thread.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tercet_client::Error;

/// How a call or a request ended. A write that failed may still take effect. Later versions may add
/// values, which are failures.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Success.
    TercetOk = 0,
    /// No failure: nothing has completed yet, or it is too early to sleep.
    TercetAgain = 1,
    /// An argument is not allowed, or another thread is using the client. Nothing was done.
    TercetInvalid = 2,
    /// No relay can be reached that serves the volume. Trying again may help.
    TercetUnreachable = 3,
    /// Every relay refuses the client, as for a wrong secret or volume, or a revoked key.
    TercetRefused = 4,
    /// The connection ended with this write unanswered, and writes are not sent again.
    TercetInterrupted = 5,
    /// The volume has no majority of replicas.
    TercetNoQuorum = 6,
    /// A majority of the replicas lost power, and writes that were not flushed may be lost.
    TercetWritesLost = 7,
    /// The process or its RDMA card lacks something, such as locked memory.
    TercetResources = 8,
    /// No replica has an undamaged copy of the range, or too few can write it.
    TercetBadBlock = 9,
    /// The replicas' disks are full.
    TercetNoSpace = 10,
    /// The volume, the snapshot or the client is read-only.
    TercetReadOnly = 11,
    /// The snapshot has been deleted.
    TercetNoSnapshot = 12,
    /// The volume is being rolled back or filled.
    TercetNotWhole = 13,
    /// The data was damaged between the client and the relay, each time that it was sent.
    TercetDamaged = 14,
    /// An NVMe host has reserved the volume.
    TercetReserved = 15,
    /// A bug in the library. The client can only be closed.
    TercetInternal = 16,
}

#[derive(Debug)]
pub(crate) enum Failure {
    Client(Error),
    Library(Status, String),
}

impl Failure {
    #[cold]
    pub(crate) fn invalid(reason: impl Display) -> Self {
        Self::Library(Status::TercetInvalid, reason.to_string())
    }

    #[cold]
    pub(crate) fn resources(reason: impl Display) -> Self {
        Self::Library(Status::TercetResources, reason.to_string())
    }

    #[cold]
    pub(crate) fn internal(reason: impl Display) -> Self {
        Self::Library(Status::TercetInternal, reason.to_string())
    }

    #[cold]
    fn of_panic(cause: &(dyn Any + Send)) -> Self {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or_else(|| cause.downcast_ref().copied()).unwrap_or("a panic");
        Self::internal(format_args!("a bug in libtercet: {text}"))
    }

    /// Makes its text the thread's last error.
    #[cold]
    pub(crate) fn report(self) -> Status {
        let (status, text) = match self {
            Self::Client(error) => (status_of(&error), error.to_string()),
            Self::Library(status, text) => (status, text),
        };
        let fits = |&end: &usize| text.is_char_boundary(end);
        let length = (0..TEXT_BYTES).rfind(fits).unwrap_or(0);
        let mut bytes = [0; TEXT_BYTES];
        bytes[..length].copy_from_slice(&text.as_bytes()[..length]);
        LAST_ERROR.set(bytes);
        status
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Client(error)
    }
}

fn status_of(error: &Error) -> Status {
    match error {
        Error::Invalid { .. } => Status::TercetInvalid,
        Error::Unreachable { .. } => Status::TercetUnreachable,
        Error::Refused { .. } => Status::TercetRefused,
        Error::Interrupted => Status::TercetInterrupted,
        Error::NoQuorum => Status::TercetNoQuorum,
        Error::WritesLost => Status::TercetWritesLost,
        Error::Resources { .. } => Status::TercetResources,
        Error::BadBlock => Status::TercetBadBlock,
        Error::NoSpace => Status::TercetNoSpace,
        Error::ReadOnly => Status::TercetReadOnly,
        Error::NoSnapshot => Status::TercetNoSnapshot,
        Error::NotWhole => Status::TercetNotWhole,
        Error::Damaged => Status::TercetDamaged,
        Error::Reserved => Status::TercetReserved,
        _ => Status::TercetInternal,
    }
}

const TEXT_BYTES: usize = 2048;

thread_local! {
    /// It needs no destructor, so a call works even while its thread is exiting.
    static LAST_ERROR: Cell<[u8; TEXT_BYTES]> = const { Cell::new([0; TEXT_BYTES]) };
}

/// Runs the body of an exported function.
pub(crate) fn guard(body: impl FnOnce() -> Result<Status, Failure>) -> Status {
    // A panic poisons the lock of the client that it interrupts, so no later call sees its state.
    let outcome = catch_unwind(AssertUnwindSafe(body));
    outcome.unwrap_or_else(|cause| Err(Failure::of_panic(&*cause))).unwrap_or_else(Failure::report)
}

/// The cause of this thread's last failed call, or of the last failed completion that it took, in
/// UTF-8. It is never null, and lasts until the thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_last_error() -> *const c_char {
    LAST_ERROR.with(|text| text.as_ptr().cast_const().cast())
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn last_error() -> String {
        let bytes = LAST_ERROR.get();
        std::ffi::CStr::from_bytes_until_nul(&bytes).unwrap().to_str().unwrap().into()
    }

    #[test]
    fn a_long_text_is_cut_between_characters_and_stays_in_its_thread() {
        assert_eq!(guard(|| Err(Failure::invalid("é".repeat(TEXT_BYTES)))), Status::TercetInvalid);
        assert_eq!(last_error(), "é".repeat(TEXT_BYTES / 2 - 1));
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
    }
}
