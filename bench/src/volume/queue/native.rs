//! Through `tercet-client`.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::Result;
use tercet_client::{Buffer, Client, Options, Request};

use super::{Operation, Queue, Slots};

pub(in super::super) struct NativeQueue {
    buffers: Vec<Option<Buffer>>,
    client: Client,
    /// The slot of each ticket from `first_ticket` on, until it completes.
    slots: VecDeque<Option<usize>>,
    first_ticket: u64,
}

impl NativeQueue {
    pub(in super::super) fn open(options: &Options, Slots { count, bytes }: Slots) -> Result<Self> {
        let mut client = options.clone().spin(Duration::ZERO).connect()?;
        // From the pool if that has enough, since a read into one of those needs no copy.
        let pooled: Option<Vec<_>> = (0..count).map(|_| client.buffer(bytes)).collect();
        let buffers = pooled.map_or_else(|| client.register(vec![0; count * bytes], bytes), Ok)?;
        let buffers = buffers.into_iter().map(Some).collect();
        Ok(Self { buffers, client, slots: VecDeque::with_capacity(2 * count), first_ticket: 0 })
    }
}

impl Queue for NativeQueue {
    fn buffer(&mut self, slot: usize) -> &mut [u8] {
        self.buffers[slot].as_mut().expect("the slot is free")
    }

    fn submit(&mut self, slot: usize, operation: Operation) {
        let mut buffer = || self.buffers[slot].take().expect("the slot is free");
        self.client.submit(match operation {
            Operation::Read { offset } => Request::read(offset, buffer()),
            Operation::Write { offset, fua: false } => Request::write(offset, buffer()),
            Operation::Write { offset, fua: true } => Request::write(offset, buffer()).fua(),
            Operation::Flush => Request::flush(),
        });
        self.slots.push_back(Some(slot));
    }

    fn poll(&mut self, timeout: Duration) -> Result<Option<(usize, Result<()>)>> {
        let completion =
            if timeout.is_zero() { self.client.poll() } else { self.client.wait_timeout(timeout) };
        let Some(completion) = completion else { return Ok(None) };
        let place = (completion.ticket.0 - self.first_ticket) as usize;
        let slot = self.slots[place].take().expect("each completes once");
        while let Some(None) = self.slots.front() {
            self.slots.pop_front();
            self.first_ticket += 1;
        }
        if let Some(buffer) = completion.buffer {
            self.buffers[slot] = Some(buffer);
        }
        Ok(Some((slot, completion.result.map_err(Into::into))))
    }
}
