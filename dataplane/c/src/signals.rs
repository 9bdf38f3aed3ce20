//! Keeps the application's signals away from the library's threads.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::thread::{self, JoinHandle};

/// Starts a thread that has every signal blocked, as have the threads that it starts in turn.
/// Otherwise one of them could take a signal that the application waits for, or die of SIGPIPE.
pub(crate) fn spawn_with_signals_blocked<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: the first call fills `all`, and the second `before`. With these arguments neither fails.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name("tercet-open".into()).spawn(work);
    // SAFETY: `before` was filled above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), null_mut()) };
    thread
}
