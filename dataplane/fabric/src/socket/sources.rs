//! Descriptors on a polling core. One epoll call a turn says which are worth a system call.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};
use rustix::io::Errno;
use tercet_scheduler::WakeFlag;

pub(super) const INPUT: EventFlags =
    EventFlags::IN.union(EventFlags::PRI).union(EventFlags::RDHUP).union(EventFlags::ET);
pub(super) const HANGUP: EventFlags =
    EventFlags::RDHUP.union(EventFlags::HUP).union(EventFlags::ERR);

/// One core's epoll set.
#[derive(Debug)]
pub(crate) struct Sources {
    pub(super) epoll: OwnedFd,
    /// What has been seen on each descriptor and not yet used up, and whom to tell of more.
    seen: RefCell<Vec<Option<(EventFlags, WakeFlag)>>>,
    /// Sockets that carry data. The others matter only to a core that sleeps.
    pub(super) data_sockets: Cell<usize>,
    pub events: Cell<u64>,
}

impl Sources {
    pub(crate) fn new() -> io::Result<Rc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        Ok(Rc::new(Self {
            epoll,
            seen: RefCell::default(),
            data_sockets: Cell::new(0),
            events: Cell::new(0),
        }))
    }

    pub(crate) fn has_data_sockets(&self) -> bool {
        self.data_sockets.get() > 0
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// Notes what is ready, waiting up to `timeout` for it. Returns whether anything was.
    #[inline(never)]
    pub(crate) fn gather(&self, timeout: Option<Duration>) -> bool {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut events = [const { MaybeUninit::<Event>::uninit() }; 64];
        let events = match epoll::wait(&self.epoll, &mut events, timeout.as_ref()) {
            Ok((events, _)) => events,
            Err(Errno::INTR) => return true,
            Err(error) => unreachable!("epoll_wait on our own set failed: {error}"),
        };
        self.events.set(self.events.get() + events.len() as u64);
        let mut seen = self.seen.borrow_mut();
        for &Event { flags, data, .. } in &*events {
            if let Some((seen, wake_flag)) = &mut seen[data.u64() as usize] {
                *seen |= flags;
                wake_flag.raise();
            }
        }
        !events.is_empty()
    }

    pub(crate) fn raise_all(&self) {
        self.seen.borrow().iter().flatten().for_each(|(_, wake_flag)| wake_flag.raise());
    }
}

/// A descriptor that ends the core's sleep when it becomes readable.
#[derive(Debug)]
pub struct Watch {
    pub(super) sources: Rc<Sources>,
    pub(super) fd: OwnedFd,
    pub(super) slot: usize,
}

impl Watch {
    pub(crate) fn new(sources: &Rc<Sources>, fd: OwnedFd) -> io::Result<Self> {
        let mut seen = sources.seen.borrow_mut();
        let slot = seen.iter().position(Option::is_none).unwrap_or(seen.len());
        epoll::add(&sources.epoll, &fd, EventData::new_u64(slot as u64), INPUT)?;
        if slot == seen.len() {
            seen.push(None);
        }
        seen[slot] = Some((EventFlags::IN | EventFlags::OUT, WakeFlag::default()));
        Ok(Self { sources: sources.clone(), fd, slot })
    }

    pub(crate) fn wake_on_input(&self, wake_flag: &WakeFlag) {
        if let Some((_, own)) = &mut self.sources.seen.borrow_mut()[self.slot] {
            *own = wake_flag.clone();
        }
    }

    pub(super) fn has_seen(&self, flags: EventFlags) -> bool {
        let seen = self.sources.seen.borrow();
        seen[self.slot].as_ref().is_some_and(|(seen, _)| seen.intersects(flags))
    }

    pub(super) fn forget(&self, flags: EventFlags) {
        if let Some((seen, _)) = &mut self.sources.seen.borrow_mut()[self.slot] {
            seen.remove(flags);
        }
    }

    /// Whether it has become readable since the last call. If so, the caller drains it.
    pub(crate) fn take_readable(&self) -> bool {
        let is_readable = self.has_seen(EventFlags::IN);
        self.forget(EventFlags::IN);
        is_readable
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // Closing is not enough while a duplicate of the descriptor is open.
        _ = epoll::delete(&self.sources.epoll, &self.fd);
        self.sources.seen.borrow_mut()[self.slot] = None;
    }
}
