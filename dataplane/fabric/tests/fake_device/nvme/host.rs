//! A host's controller, set up in the order that Linux keeps.

use std::net::SocketAddrV4;

use tercet_control::Ready;

use super::queue::{COMMAND_BYTES, Command, Data, Queue};
use crate::card::Card;
use crate::conformance::rig::noise;

pub(super) const DEPTH: usize = 128;
pub(super) const BLOCK_BYTES: usize = 512;
const ADMIN_DEPTH: usize = 32;

pub(super) const WRITE: u8 = 1;
pub(super) const READ: u8 = 2;
const SET_FEATURES: u8 = 9;
const KEEP_ALIVE: u8 = 0x18;
const FABRICS: u8 = 0x7f;

/// `words` start at dword 10. A fabrics command has its kind in place of the namespace.
fn command(opcode: u8, namespace: u8, words: &[u32]) -> Command {
    let mut command = [0; COMMAND_BYTES];
    (command[0], command[1], command[4]) = (opcode, 0x40, namespace);
    for (place, word) in command[40..].as_chunks_mut().0.iter_mut().zip(words) {
        *place = word.to_le_bytes();
    }
    command
}

pub(super) fn io(opcode: u8, offset: usize, length: usize) -> Command {
    command(opcode, 1, &[(offset / BLOCK_BYTES) as u32, 0, (length / BLOCK_BYTES) as u32 - 1])
}

pub(super) fn greeting(format: u16, number: u16, depth: usize, controller: u16) -> Vec<u8> {
    let fields = [format, number, depth as u16, depth as u16 - 1, controller];
    [fields.map(u16::to_le_bytes).as_flattened(), &[0; 22]].concat()
}

pub(super) fn address_of(relay: &Ready) -> SocketAddrV4 {
    relay.nvme[0].to_string().strip_prefix("rdma:").unwrap().parse().unwrap()
}

pub(super) struct Host<'a> {
    pub io: Vec<Queue>,
    pub admin: Queue,
    pub controller: u16,
    card: &'a Card,
    address: SocketAddrV4,
    /// Connect's data.
    identity: Vec<u8>,
}

impl<'a> Host<'a> {
    /// With an enabled controller, which needs no Keep Alive.
    pub(super) fn new(card: &'a Card, relay: &Ready, volume: &str, name: &str) -> Self {
        let (address, mut identity) = (address_of(relay), vec![0; 1024]);
        identity[16..18].fill(0xff);
        for (start, name) in [(256, volume), (512, name)] {
            let nqn = format!("nqn.2026-12.io.tercet:{name}");
            identity[start..][..nqn.len()].copy_from_slice(nqn.as_bytes());
        }
        let greeting = greeting(0, 0, ADMIN_DEPTH, 0);
        let mut admin = Queue::dial(card, address, ADMIN_DEPTH, &greeting).unwrap();
        admin.post_receives(0..ADMIN_DEPTH);
        let connect = command(FABRICS, 1, &[0, ADMIN_DEPTH as u32 - 1]);
        let controller = admin.call(connect, Data::Keyed(identity.clone())).result as u16;
        identity[16..18].copy_from_slice(&controller.to_le_bytes());
        admin.call(command(FABRICS, 0, &[0, 0x14, 0x46_0001]), Data::None);
        Self { io: Vec::new(), admin, controller, card, address, identity }
    }

    pub(super) fn with_queues(mut self, count: u16) -> Self {
        self.ask_for_queues(count);
        self.admin.wait();
        self.open_queues(count);
        self
    }

    /// Leaves the answer in the admin queue.
    pub(super) fn ask_for_queues(&mut self, count: u16) {
        let counts = u32::from(count - 1) * 0x1_0001;
        self.admin.submit(command(SET_FEATURES, 0, &[7, counts]), Data::None);
    }

    pub(super) fn keep_alive(&mut self) {
        self.admin.call(command(KEEP_ALIVE, 0, &[]), Data::None);
    }

    pub(super) fn submit_keep_alive(&mut self) -> usize {
        self.admin.submit(command(KEEP_ALIVE, 0, &[]), Data::None)
    }

    pub(super) fn open_queues(&mut self, count: u16) {
        let queues: Vec<_> = (1..=count).map(|number| self.dial(number, 0)).collect();
        for (number, queue) in (1..).zip(queues) {
            queue.post_receives(0..DEPTH);
            self.connect(number, queue);
        }
    }

    /// Older hosts give 0 for the controller.
    pub(super) fn dial(&self, number: u16, controller: u16) -> Queue {
        Queue::dial(self.card, self.address, DEPTH, &greeting(0, number, DEPTH, controller))
            .unwrap()
    }

    pub(super) fn connect(&mut self, number: u16, mut queue: Queue) {
        let connect = command(FABRICS, 1, &[u32::from(number) << 16, DEPTH as u32 - 1]);
        queue.call(connect, Data::InCapsule(self.identity.clone()));
        self.io.push(queue);
    }

    /// Writes on each queue, and reads that back. Says whether every key was invalidated.
    #[track_caller]
    pub(super) fn round_trip(&mut self, seed: u64) -> bool {
        let (data, mut were_invalidated) = (noise(seed, 64 << 10), true);
        for queue in &mut self.io {
            let written = queue.call(io(WRITE, 0, data.len()), Data::Keyed(data.clone()));
            let read = queue.call(io(READ, 0, data.len()), Data::Keyed(vec![0; data.len()]));
            assert!(read.data == data, "it has read other data than it wrote");
            were_invalidated &= written.was_invalidated && read.was_invalidated;
        }
        were_invalidated
    }
}
