//! The control thread's end of a core.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use core_affinity::CoreId;
use tercet_fabric::{Poller, PollerHandle};
use tercet_memory::Backlog;

use crate::channel::Shared;
use crate::core::Core;
use crate::hardware::HardwareCounters;
use crate::{Command, Counters, Event, HardwareCounts};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PollMode {
    Busy,
    /// Sleeps after this long without work.
    Adaptive {
        spin: Duration,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct CoreSettings {
    pub number: usize,
    /// `None` leaves it unpinned.
    pub cpu: Option<usize>,
    pub poll: PollMode,
}

pub struct CoreHandle {
    settings: CoreSettings,
    numa_node: Option<u32>,
    shared: Arc<Shared>,
    poller: PollerHandle,
    hardware: RefCell<HardwareCounters>,
}

impl CoreHandle {
    /// Returns once the core is pinned and polling.
    pub fn spawn(settings: CoreSettings) -> io::Result<Self> {
        let (shared, poller) = (Shared::new()?, PollerHandle::new()?);
        let for_core = (shared.clone(), poller.clone());
        let (report, outcome) = mpsc::channel();
        std::thread::Builder::new().name(format!("core-{}", settings.number)).spawn(move || {
            let (shared, poller) = for_core;
            match pin(settings.cpu).and_then(|()| Ok((Poller::new(&poller)?, Backlog::new()?))) {
                Ok((poller, backlog)) => {
                    let core = Core::new(shared, backlog);
                    _ = report.send(Ok(HardwareCounters::of_this_thread()));
                    core.run(poller, settings.poll);
                }
                Err(cause) => _ = report.send(Err(cause)),
            }
        })?;
        let hardware = outcome.recv().map_err(io::Error::other)??.into();
        let numa_node = settings.cpu.and_then(numa_node_of);
        Ok(Self { settings, numa_node, shared, poller, hardware })
    }

    pub fn settings(&self) -> CoreSettings {
        self.settings
    }

    /// `None` if it is not pinned, or the kernel knows of no nodes.
    pub fn numa_node(&self) -> Option<u32> {
        self.numa_node
    }

    pub fn poller(&self) -> &PollerHandle {
        &self.poller
    }

    pub fn counters(&self) -> &Counters {
        &self.shared.counters
    }

    pub fn hardware_counts(&self) -> HardwareCounts {
        self.hardware.borrow_mut().read()
    }

    /// Gives the command back if the queue is full.
    #[must_use]
    pub fn try_send(&self, command: Command) -> Option<Command> {
        let refused = self.shared.commands.push(command).err();
        self.poller.waker().wake();
        refused
    }

    pub fn poll_event(&self) -> Option<Event> {
        self.shared.events.pop()
    }

    /// Signalled after each batch of events. Watch it edge-triggered.
    pub fn event_fd(&self) -> BorrowedFd<'_> {
        self.shared.eventfd.as_fd()
    }
}

fn numa_node_of(cpu: usize) -> Option<u32> {
    let mut entries =
        std::fs::read_dir(format!("/sys/devices/system/cpu/cpu{cpu}")).ok()?.flatten();
    entries.find_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
}

fn pin(cpu: Option<usize>) -> io::Result<()> {
    match cpu {
        Some(id) if !core_affinity::set_for_current(CoreId { id }) => {
            Err(io::Error::other(format!("cannot pin a thread to CPU {id}")))
        }
        _ => Ok(()),
    }
}
