//! Gives back the memory of a buffer that is not in use, and keeps its addresses. So the buffer can be
//! filled again without an allocation.

use rustix::mm::{Advice, madvise};

/// Releases the whole pages that lie beyond the list's length.
pub(crate) fn release<T>(list: &mut Vec<T>) {
    // SAFETY: it touches no memory.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let spare = list.spare_capacity_mut();
    let (bytes, start) = (size_of_val(spare), spare.as_mut_ptr().cast::<u8>());
    let skip = start.addr().wrapping_neg() % page_bytes;
    let length = bytes.saturating_sub(skip) / page_bytes * page_bytes;
    if length > 0 {
        // SAFETY: the pages lie within the spare capacity, which is borrowed and may hold anything.
        _ = unsafe { madvise(start.add(skip).cast(), length, Advice::LinuxDontNeed) };
    }
}
