//! To a vhost-user-blk disk, as a guest would, with the virtio driver of the blkio crate.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use blkio::{Blkio, Blkioq, Errno, MemoryRegion, ReqFlags};

use super::{Operation, Queue, Slots};

/// The most that QEMU's own back end takes. Further requests wait in the driver.
const QUEUE_SIZE: i32 = 1024;

pub(in super::super) struct VhostUserQueue {
    queue: Blkioq,
    /// A buffer for each slot. It is mapped for as long as the driver lives.
    memory: MemoryRegion,
    bytes: usize,
    is_lent: Vec<bool>,
    pub size_bytes: u64,
    _driver: Blkio,
}

impl VhostUserQueue {
    pub(in super::super) fn open(path: &str, slots: Slots, writes: bool) -> Result<Self> {
        let open = || {
            let mut driver = Blkio::new("virtio-blk-vhost-user")?;
            driver.set_str("path", path)?;
            driver.set_bool("read-only", !writes)?;
            driver.connect()?;
            driver.set_i32("queue-size", QUEUE_SIZE)?;
            let queue = driver.start()?.queues.pop().expect("it has one by default");
            let memory = driver.alloc_mem_region(slots.count * slots.bytes)?;
            driver.map_mem_region(&memory)?;
            let (size_bytes, is_lent) = (driver.get_u64("capacity")?, vec![false; slots.count]);
            blkio::Result::Ok(Self {
                queue,
                memory,
                bytes: slots.bytes,
                is_lent,
                size_bytes,
                _driver: driver,
            })
        };
        open().with_context(|| format!("opening the vhost-user disk at {path}"))
    }
}

impl Queue for VhostUserQueue {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        assert!(!self.is_lent[slot], "the slot is in flight");
        let start = std::ptr::with_exposed_provenance_mut(self.memory.addr + slot * self.bytes);
        // SAFETY: the slot's index was just checked, so its buffer lies in the mapping, which began as
        // zeros. The back end touches a buffer only while it is lent.
        unsafe { std::slice::from_raw_parts_mut(start, self.bytes) }
    }

    fn submit(&mut self, slot: usize, operation: Operation) {
        let (start, plain) = (self.buffer(slot).as_mut_ptr(), ReqFlags::empty());
        self.is_lent[slot] = true;
        match operation {
            Operation::Read { offset } => self.queue.read(offset, start, self.bytes, slot, plain),
            Operation::Write { offset, fua } => {
                let flags = if fua { ReqFlags::FUA } else { plain };
                self.queue.write(offset, start, self.bytes, slot, flags);
            }
            Operation::Flush => self.queue.flush(slot, plain),
        }
    }

    fn poll(&mut self, mut timeout: Duration) -> Result<Option<(usize, Result<()>)>> {
        let (mut completions, waits) = ([MaybeUninit::uninit()], !timeout.is_zero());
        match self.queue.do_io(&mut completions, waits.into(), waits.then_some(&mut timeout), None)
        {
            Ok(0) => return Ok(None),
            Ok(_) => {}
            Err(cause) if [Errno::TIME, Errno::INTR].contains(&cause.errno()) => return Ok(None),
            Err(cause) => return Err(cause.into()),
        }
        // SAFETY: `do_io` has filled as many as it counted.
        let completion = unsafe { completions[0].assume_init_ref() };
        self.is_lent[completion.user_data] = false;
        let result = match completion.ret {
            0 => Ok(()),
            code => Err(anyhow!(io::Error::from_raw_os_error(-code))),
        };
        Ok(Some((completion.user_data, result)))
    }
}
