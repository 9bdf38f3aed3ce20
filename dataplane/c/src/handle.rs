//! Opening and closing a client, what it knows of its volume, and who may use it when.

use std::mem::MaybeUninit;
use std::panic::resume_unwind;
use std::ptr::null_mut;
use std::sync::{Mutex, TryLockError};

use crate::arguments::required;
use crate::options::OptionsHandle;
use crate::queue::Queue;
use crate::signals::spawn_with_signals_blocked;
use crate::status::{Failure, Status, guard};

/// A connection to one volume, which follows it from relay to relay.
pub struct Handle(Mutex<Queue>);

// SAFETY: a `Client` is not `Send` because its parts share counts that are not atomic, with each other
// and with its buffers. The queue owns all of those and gives none out, so they change threads
// together, under the lock. None of them uses thread-local storage.
unsafe impl Send for Handle {}
// SAFETY: as for Send; only the holder of the lock reaches the queue.
unsafe impl Sync for Handle {}

/// Nobody waits for the lock. It turns the use by two threads at once, or after a panic, into an error.
fn exclusively<T>(
    lock: &Mutex<T>,
    body: impl FnOnce(&mut T) -> Result<Status, Failure>,
) -> Result<Status, Failure> {
    match lock.try_lock() {
        Ok(mut value) => body(&mut value),
        Err(TryLockError::WouldBlock) => Err(Failure::invalid("another call is using the client")),
        Err(TryLockError::Poisoned(_)) => {
            Err(Failure::internal("a bug in libtercet has stopped this client; close it"))
        }
    }
}

/// Runs the body of an exported function.
pub(crate) fn call(
    client: Option<&Handle>,
    body: impl FnOnce(&mut Queue) -> Result<Status, Failure>,
) -> Status {
    guard(|| exclusively(&required(client, "client")?.0, body))
}

/// Tries each address once, and blocks meanwhile. After a failure `*client` is null.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_open(
    options: Option<&OptionsHandle>,
    client: Option<&mut MaybeUninit<*mut Handle>>,
) -> Status {
    guard(|| {
        let client = required(client, "client")?.write(null_mut());
        let options = required(options, "options")?.0.clone();
        if cfg!(panic = "abort") {
            return Err(Failure::internal(
                "this libtercet would abort its host on a bug; build it with `--profile library`",
            ));
        }
        let connect = move || options.connect().map(|client| Handle(Queue::new(client).into()));
        let thread = spawn_with_signals_blocked(connect)
            .map_err(|error| Failure::resources(format_args!("starting a thread: {error}")))?;
        let handle = thread.join().unwrap_or_else(|cause| resume_unwind(cause))?;
        *client = Box::into_raw(Box::new(handle));
        Ok(Status::TercetOk)
    })
}

/// Frees the client, which no other call may be using. It does not flush. Requests in flight may or
/// may not take effect, and their memory is not touched again. It does nothing with null.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_close(client: Option<Box<Handle>>) {
    guard(|| {
        drop(client);
        Ok(Status::TercetOk)
    });
}

/// Gives the volume's size. A growth shows at once.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_size(
    client: Option<&Handle>,
    size_bytes: Option<&mut MaybeUninit<u64>>,
) -> Status {
    call(client, |queue| {
        required(size_bytes, "size_bytes")?.write(queue.size_bytes());
        Ok(Status::TercetOk)
    })
}

/// Gives whether writes are refused: for a snapshot, by the options, or by the client's key.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_is_read_only(
    client: Option<&Handle>,
    is_read_only: Option<&mut MaybeUninit<bool>>,
) -> Status {
    call(client, |queue| {
        required(is_read_only, "is_read_only")?.write(queue.client().is_read_only());
        Ok(Status::TercetOk)
    })
}

/// Returns TERCET_OK if the client had a relay when it last polled, and otherwise fails with the cause.
#[unsafe(no_mangle)]
pub extern "C" fn tercet_outage(client: Option<&Handle>) -> Status {
    call(client, |queue| match queue.client().outage() {
        Some(error) => Err(error.clone().into()),
        None => Ok(Status::TercetOk),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::tests::last_error;

    #[test]
    fn a_panic_becomes_a_status_and_stops_only_its_client() {
        let (broken, other) = (Mutex::new(7), Mutex::new(8));
        let status = guard(|| exclusively(&broken, |value| panic!("it is {value}")));
        assert_eq!(status, Status::TercetInternal);
        assert_eq!(last_error(), "a bug in libtercet: it is 7");
        let call = |lock| guard(|| exclusively(lock, |_| Ok(Status::TercetOk)));
        assert_eq!((call(&broken), call(&other)), (Status::TercetInternal, Status::TercetOk));
        assert!(last_error().ends_with("close it"));
    }
}
