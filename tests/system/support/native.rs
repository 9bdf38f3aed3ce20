//! A native client that keeps many requests in flight, and checks every byte that it reads.

use std::collections::HashMap;
use std::ops::Range;

use tercet_client::{Buffer, Client, Error, Options, POOL_BUFFER_BYTES_MAX, Request, Ticket};

use super::cluster::SECRET;
use super::{MIB, assert_same_bytes, until};

const SECTOR: usize = 512;
const LARGEST: usize = 4 * MIB;

pub(crate) fn options(addresses: &[&str]) -> Options {
    Options::new(addresses.iter().copied()).secret(SECRET)
}

/// Each call tries a relay once, and on a busy machine it may be slow or not serving just then.
#[track_caller]
pub(crate) fn retry_within<T>(mut call: impl FnMut() -> Result<T, Error>) -> T {
    until("the relay to be reachable", || match call() {
        Err(Error::Unreachable { .. }) => None,
        outcome => Some(outcome.unwrap()),
    })
}

pub(crate) struct Oracle {
    pub client: Client,
    /// What the volume holds once all that was submitted has completed.
    pub expected: Vec<u8>,
    /// Sizes are powers of two within this, or a sector less.
    pub size_shifts: Range<u32>,
    pub depth: usize,
    options: Options,
    own_buffers: Vec<Buffer>,
    /// Each one's range, and whether it is a read. No two overlap.
    in_flight: HashMap<Ticket, (Range<usize>, bool)>,
    dice: fastrand::Rng,
}

impl Oracle {
    /// The volume must hold zeros.
    pub(crate) fn new(options: &Options) -> Self {
        let mut client = retry_within(|| options.connect());
        // A byte off, since an application's memory has any alignment.
        struct Unaligned(Vec<u8>);
        impl AsMut<[u8]> for Unaligned {
            fn as_mut(&mut self) -> &mut [u8] {
                &mut self.0[1..]
            }
        }
        Self {
            own_buffers: client.register(Unaligned(vec![0; 2 * LARGEST + 1]), LARGEST).unwrap(),
            expected: vec![0; client.size_bytes() as usize],
            client,
            size_shifts: SECTOR.ilog2()..LARGEST.ilog2() + 1,
            depth: 32,
            options: options.clone(),
            in_flight: HashMap::new(),
            dice: fastrand::Rng::with_seed(1),
        }
    }

    /// Submits one request, unless it would overlap another or finds no buffer.
    fn submit(&mut self) -> Option<()> {
        let length = ((1 << self.dice.u32(self.size_shifts.clone()))
            - self.dice.usize(..2) * SECTOR)
            .max(SECTOR);
        let start = self.dice.usize(..=(self.expected.len() - length) / SECTOR) * SECTOR;
        let (range, offset, choice) = (start..start + length, start as u64, self.dice.u8(..20));
        if self.in_flight.values().any(|(other, _)| other.start < range.end && start < other.end) {
            return None;
        }
        let request = match choice {
            0 => Request::flush(),
            1 => {
                self.expected[range.clone()].fill(0);
                Request::zero(offset, length as u64)
            }
            2..10 => Request::read(offset, self.buffer(length)?),
            _ => {
                let mut buffer = self.buffer(length)?;
                self.dice.fill(&mut buffer);
                self.expected[range.clone()].copy_from_slice(&buffer);
                let write = Request::write(offset, buffer);
                if choice == 10 { write.fua() } else { write }
            }
        };
        self.in_flight.insert(self.client.submit(request), (range, (2..10).contains(&choice)));
        Some(())
    }

    fn buffer(&mut self, length: usize) -> Option<Buffer> {
        if length <= POOL_BUFFER_BYTES_MAX && self.dice.u8(..8) > 0 {
            return self.client.buffer(length);
        }
        let mut buffer = self.own_buffers.pop()?;
        buffer.set_len(length);
        Some(buffer)
    }

    fn complete(&mut self) -> Option<()> {
        let completion = self.client.wait()?;
        let (range, is_read) =
            self.in_flight.remove(&completion.ticket).expect("one completion each");
        completion.result.unwrap();
        if is_read {
            assert_same_bytes(completion.buffer.as_ref().unwrap(), &self.expected[range], "a read");
        }
        self.own_buffers.extend(completion.buffer.filter(|buffer| buffer.capacity() == LARGEST));
        Some(())
    }

    /// Leaves the window as full as it can be.
    pub(crate) fn run(&mut self, completions: usize) {
        for _ in 0..completions {
            self.complete();
            for _ in 0..self.depth {
                _ = self.in_flight.len() < self.depth && self.submit().is_some();
            }
        }
    }

    /// Reads everything back, and returns it.
    pub(crate) fn finish(mut self) -> Vec<u8> {
        while self.complete().is_some() {}
        assert!(self.in_flight.is_empty() && self.own_buffers.len() == 2);
        let mut found = vec![1; self.expected.len()];
        retry_within(|| self.options.connect_blocking()).read(0, &mut found).unwrap();
        assert_same_bytes(&found, &self.expected, "the volume");
        found
    }
}
