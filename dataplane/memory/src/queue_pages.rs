//! Gives back the pages of a queue that keeps its capacity.

use std::collections::VecDeque;

use rustix::mm::{Advice, madvise};

/// Does nothing unless the queue is empty. It neither frees nor allocates.
pub fn release_queue_pages<T>(queue: &mut VecDeque<T>) {
    if !queue.is_empty() {
        return;
    }
    let mut unused = Vec::from(std::mem::take(queue));
    let room = unused.spare_capacity_mut().as_mut_ptr_range();
    // SAFETY: it only reads a constant of the system.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let first = room.start.addr().next_multiple_of(page);
    let length = (room.end.addr() / page * page).saturating_sub(first);
    if length > 0 {
        // SAFETY: these whole pages lie inside the vector's allocation, which holds no value.
        _ = unsafe { madvise(room.start.with_addr(first).cast(), length, Advice::LinuxDontNeed) };
    }
    *queue = unused.into();
}

#[test]
fn a_queue_keeps_its_values_and_its_capacity() {
    let mut queue = VecDeque::from_iter(0..100_000_u32);
    let capacity = queue.capacity();
    release_queue_pages(&mut queue);
    assert!(queue.drain(..).eq(0..100_000));
    release_queue_pages(&mut queue);
    assert_eq!(queue.capacity(), capacity);
}
