//! Lets a copy through a file's mapping survive SIGBUS, which the kernel raises for a page that the
//! file cannot supply: one past its end, in a hole on a full file system, or on a bad sector.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem;
use std::ops::Range;
use std::ptr::{NonNull, null, null_mut};
use std::sync::OnceLock;
use std::sync::atomic::{Ordering, compiler_fence};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

struct Installed {
    page_bytes: usize,
    previous: libc::sigaction,
}

static INSTALLED: OnceLock<Installed> = OnceLock::new();

thread_local! {
    /// The addresses that this thread is copying to or from. The handler empties it.
    static GUARDED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

/// Proof that the process has the handler.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BusGuard {
    page_bytes: usize,
}

impl BusGuard {
    pub(crate) fn install() -> Self {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the form that its flags state.
        let installed = INSTALLED.get_or_init(|| unsafe {
            let (mut ours, mut previous): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
            ours.sa_sigaction = handle as Handler as usize;
            ours.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(libc::SIGBUS, &ours, &mut previous);
            Installed { page_bytes: libc::sysconf(libc::_SC_PAGESIZE) as usize, previous }
        });
        Self { page_bytes: installed.page_bytes }
    }

    /// Runs `copy`. False if it faulted in `part`, whose [`pages`](Self::pages) are then private
    /// memory and no longer the file.
    ///
    /// # Safety
    /// The pages of `part` are the caller's own mapping, and nothing borrows from them.
    #[inline]
    pub(crate) unsafe fn survive(self, part: NonNull<[u8]>, copy: impl FnOnce()) -> bool {
        let start = part.as_ptr().expose_provenance();
        GUARDED.set((start, start + part.len()));
        compiler_fence(Ordering::SeqCst);
        copy();
        compiler_fence(Ordering::SeqCst);
        GUARDED.replace((0, 0)).0 != 0
    }

    /// The whole pages that hold a range of addresses, or of offsets in a mapping.
    pub(crate) fn pages(self, bytes: Range<usize>) -> Range<usize> {
        bytes.start - bytes.start % self.page_bytes..bytes.end.next_multiple_of(self.page_bytes)
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // Until `install` has returned, the fault simply repeats.
    let Some(Installed { page_bytes, previous }) = INSTALLED.get() else { return };
    // SAFETY: the kernel passes a valid `siginfo_t`. Its address means something only in a fault.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr().addr()) };
    let (start, end) = GUARDED.get();
    let pages = BusGuard { page_bytes: *page_bytes }.pages(start..end);
    if is_fault && pages.contains(&address) {
        let (access, kind) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::FIXED);
        let first = std::ptr::with_exposed_provenance_mut(pages.start);
        // SAFETY: the caller of `survive` owns these pages. It is a bare system call.
        if unsafe { mmap_anonymous(first, pages.len(), access, kind) }.is_ok() {
            return GUARDED.set((0, 0));
        }
    }
    // SAFETY: `previous` came from the kernel, and its flags state its handler's form.
    // `sigaction` and `raise` may be called in a handler.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_IGN if !is_fault => return,
            libc::SIG_DFL | libc::SIG_IGN => {
                _ = libc::sigaction(signal, &mem::zeroed(), null_mut())
            }
            other if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, Handler>(other)(signal, info, context);
            }
            other => mem::transmute::<usize, extern "C" fn(c_int)>(other)(signal),
        }
        // Rust's own handler restores the default and counts on the fault to repeat. After a
        // signal that was sent, the process would live on without this guard.
        let mut present: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, null(), &mut present);
        if present.sa_sigaction == libc::SIG_DFL && !is_fault {
            libc::raise(signal);
        }
    }
}
