//! A run queue whose members control names by their keys.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};

use tercet_scheduler::{RunQueue, WakeFlag};

/// The members are boxed, so that a look at thousands of parked ones touches little memory.
pub(crate) struct Members<T> {
    queue: RunQueue<Box<T>>,
    wake_flags: BTreeMap<usize, WakeFlag>,
}

impl<T> Members<T> {
    pub(crate) fn new() -> Self {
        Self { queue: RunQueue::new(&WakeFlag::default()), wake_flags: BTreeMap::new() }
    }

    pub(crate) fn insert(&mut self, key: usize, make: impl FnOnce(&WakeFlag) -> T) {
        self.queue.add(|wake_flag| {
            self.wake_flags.insert(key, wake_flag.clone());
            Box::new(make(wake_flag))
        });
    }

    /// Wakes the member.
    pub(crate) fn get(&mut self, key: usize) -> Option<&mut T> {
        self.queue.member_with(self.wake_flags.get(&key)?).map(Box::as_mut)
    }

    /// Drops each member that is awake, and for which `is_done` gives its key.
    pub(crate) fn remove_awake(&mut self, mut is_done: impl FnMut(&mut T) -> Option<usize>) {
        let wake_flags = &mut self.wake_flags;
        self.queue
            .retain_awake(|member| is_done(member).map(|key| wake_flags.remove(&key)).is_none());
    }
}

impl<T> Deref for Members<T> {
    type Target = RunQueue<Box<T>>;

    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl<T> DerefMut for Members<T> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.queue
    }
}
