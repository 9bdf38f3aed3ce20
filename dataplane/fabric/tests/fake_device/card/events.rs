//! A queue of events behind a descriptor.

use std::collections::VecDeque;
use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{OFlags, fcntl_getfl};

pub(super) struct Events<T> {
    fd: OwnedFd,
    pub queue: VecDeque<T>,
    is_signalled: std::cell::Cell<bool>,
}

impl<T> Events<T> {
    /// Makes an event channel that blocks, as the libraries' do, until its user changes that.
    pub(super) fn new() -> Self {
        Self {
            fd: eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
            queue: VecDeque::new(),
            is_signalled: false.into(),
        }
    }

    pub(super) fn fd(&self) -> i32 {
        self.fd.as_raw_fd()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn signal(&self) {
        self.is_signalled.set(true);
        rustix::io::write(&self.fd, &1u64.to_ne_bytes()).unwrap();
    }

    pub(super) fn push(&mut self, event: T) {
        self.queue.push_back(event);
        self.signal();
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        assert!(
            fcntl_getfl(&self.fd).unwrap().contains(OFlags::NONBLOCK),
            "a read that could block"
        );
        if self.queue.len() <= 1 && self.is_signalled.take() {
            rustix::io::read(&self.fd, &mut [0; 8]).unwrap();
        }
        self.queue.pop_front()
    }

    pub(super) fn duplicates(&self) -> usize {
        let identity = |path: &std::path::Path| {
            let text = fs::read_to_string(path).ok()?;
            text.lines().find(|line| line.starts_with("eventfd-id")).map(String::from)
        };
        let own = identity(format!("/proc/self/fdinfo/{}", self.fd()).as_ref()).unwrap();
        let all = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
        all.filter(|entry| identity(&entry.path()).as_ref() == Some(&own)).count() - 1
    }
}
