//! A VMM and its guest's virtio-blk driver in one, written from the specifications. It puts into its
//! queues whatever it is told to.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use crate::support::{MIB, WAIT_TIMEOUT, until};

pub(super) const IN: u32 = 0;
pub(super) const OUT: u32 = 1;
pub(super) const FLUSH: u32 = 4;
pub(super) const GET_ID: u32 = 8;
pub(super) const DISCARD: u32 = 11;
pub(super) const WRITE_ZEROES: u32 = 13;

pub(super) const NEXT: u16 = 1;
pub(super) const WRITABLE: u16 = 2;
pub(super) const INDIRECT: u16 = 4;

pub(super) const QUEUES: usize = 2;
pub(super) const QUEUE_SIZE: u16 = 64;
pub(super) const MEMORY_BYTES: u64 = 32 * MIB as u64;

const EVENT_IDX: u64 = 1 << 29;
/// Where the VMM has the guest's memory.
const VMM_BASE: u64 = 0x7000_0000_0000;
/// Each queue has a page for its descriptors, one for its available ring and one for its used ring.
const PAGE: u64 = 4096;

/// Its address, length, flags and successor.
pub(super) type Descriptor = (u64, u32, u16, u16);

pub(super) fn encode(descriptors: &[Descriptor]) -> Vec<u8> {
    let encode = |&(address, length, flags, next): &Descriptor| {
        let (flags, next) = (flags.to_le_bytes(), next.to_le_bytes());
        [&address.to_le_bytes()[..], &length.to_le_bytes(), &flags, &next].concat()
    };
    descriptors.iter().flat_map(encode).collect()
}

pub(super) fn header(kind: u32, offset: usize) -> Vec<u8> {
    [u64::from(kind), offset as u64 / 512].map(u64::to_le_bytes).concat()
}

/// A request that has been made available.
pub(super) struct Sent {
    queue: usize,
    head: u16,
    /// Where the device writes, and how much before the status.
    reply: (u64, usize),
}

pub(super) struct Guest {
    pub vmm: Option<Frontend>,
    memory: File,
    /// Nothing is ever freed.
    next_address: u64,
    next_descriptor: [u16; QUEUES],
    kicks: [EventFd; QUEUES],
    pub calls: [EventFd; QUEUES],
    inflight: Option<(VhostUserInflight, File)>,
    backend_channel: Option<UnixStream>,
}

impl Guest {
    pub(super) fn boot(socket: &str) -> Self {
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(MEMORY_BYTES).unwrap();
        let events = || [(); QUEUES].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
        let mut guest = Self {
            vmm: None,
            memory,
            next_address: MIB as u64,
            next_descriptor: [0; QUEUES],
            kicks: events(),
            calls: events(),
            inflight: None,
            backend_channel: None,
        };
        guest.connect(socket);
        guest
    }

    /// In QEMU's order. As that does after losing a back end, it starts each queue at its used index.
    pub(super) fn connect(&mut self, socket: &str) {
        let mut vmm = Frontend::connect(socket, QUEUES as u64).unwrap();
        let features = vmm.get_features().unwrap();
        let protocol = vmm.get_protocol_features().unwrap();
        vmm.set_protocol_features(protocol).unwrap();
        vmm.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        let (near, far) = UnixStream::pair().unwrap();
        near.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        vmm.set_backend_request_fd(&far).unwrap();
        vmm.set_owner().unwrap();
        vmm.set_features(features & !EVENT_IDX).unwrap();
        let wanted = VhostUserInflight::new(0, 0, QUEUES as u16, QUEUE_SIZE);
        let (region, file) =
            self.inflight.get_or_insert_with(|| vmm.get_inflight_fd(&wanted).unwrap());
        vmm.set_inflight_fd(region, file.as_raw_fd()).unwrap();
        vmm.add_mem_region(&self.region(MEMORY_BYTES)).unwrap();
        (self.vmm, self.backend_channel) = (Some(vmm), Some(near));
        (0..QUEUES).for_each(|queue| self.start(queue));
    }

    pub(super) fn region(&self, memory_size: u64) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo {
            guest_phys_addr: 0,
            memory_size,
            userspace_addr: VMM_BASE,
            mmap_offset: 0,
            mmap_handle: self.memory.as_raw_fd(),
        }
    }

    fn parts(queue: usize) -> [u64; 3] {
        [1, 2, 3].map(|page| (4 * queue as u64 + page) * PAGE)
    }

    pub(super) fn start(&mut self, queue: usize) {
        let [desc_table_addr, avail_ring_addr, used_ring_addr] =
            Self::parts(queue).map(|address| VMM_BASE + address);
        let (queue_max_size, queue_size, flags, log_addr) = (QUEUE_SIZE, QUEUE_SIZE, 0, None);
        let ring = VringConfigData {
            queue_max_size,
            queue_size,
            flags,
            desc_table_addr,
            used_ring_addr,
            avail_ring_addr,
            log_addr,
        };
        let (base, vmm) = (self.used(queue).len() as u16, self.vmm.as_mut().unwrap());
        vmm.set_vring_num(queue, QUEUE_SIZE).unwrap();
        vmm.set_vring_base(queue, base).unwrap();
        vmm.set_vring_addr(queue, &ring).unwrap();
        vmm.set_vring_kick(queue, &self.kicks[queue]).unwrap();
        vmm.set_vring_call(queue, &self.calls[queue]).unwrap();
        vmm.set_vring_enable(queue, true).unwrap();
    }

    /// Waits to be told of a change, and then reads the disk's size.
    pub(super) fn announced_bytes(&mut self) -> usize {
        let mut message = [0; 12];
        self.backend_channel.as_ref().unwrap().read_exact(&mut message).unwrap();
        assert_eq!(message, [2, 1, 0].map(u32::to_ne_bytes).as_flattened());
        let vmm = self.vmm.as_mut().unwrap();
        // As QEMU asks, and as older versions of Cloud Hypervisor do.
        let [config, same] = [0, 0x100].map(|offset| {
            vmm.get_config(offset, 8, VhostUserConfigFlags::empty(), &[0; 8]).unwrap().1
        });
        assert_eq!(config, same);
        usize::from_le_bytes(config.try_into().unwrap()) * 512
    }

    pub(super) fn place(&mut self, bytes: &[u8]) -> u64 {
        let address = self.next_address;
        self.memory.write_all_at(bytes, address).unwrap();
        self.next_address += bytes.len() as u64 + 1;
        address
    }

    fn bytes_at(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.memory.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    fn word_at(&self, address: u64) -> u16 {
        u16::from_le_bytes(self.bytes_at(address, 2).try_into().unwrap())
    }

    /// Whether the device has asked not to be kicked.
    pub(super) fn is_polled(&self, queue: usize) -> bool {
        self.word_at(Self::parts(queue)[2]) & 1 == 1
    }

    /// The heads of all that has been answered. No test goes round its ring.
    pub(super) fn used(&self, queue: usize) -> Vec<u16> {
        let ring = Self::parts(queue)[2];
        (0..self.word_at(ring + 2))
            .map(|index| self.word_at(ring + 4 + 8 * u64::from(index)))
            .collect()
    }

    /// Makes one descriptor available, and returns its index. It kicks only a device that wants that.
    pub(super) fn offer(&mut self, queue: usize, descriptor: Descriptor) -> u16 {
        let ([table, ring, _], head) = (Self::parts(queue), self.next_descriptor[queue]);
        self.next_descriptor[queue] += 1;
        self.memory.write_all_at(&encode(&[descriptor]), table + 16 * u64::from(head)).unwrap();
        self.memory.write_all_at(&head.to_le_bytes(), ring + 4 + 2 * u64::from(head)).unwrap();
        self.memory.write_all_at(&(head + 1).to_le_bytes(), ring + 2).unwrap();
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if !self.is_polled(queue) {
            self.kicks[queue].write(1).unwrap();
        }
        head
    }

    /// Each direction is cut into segments of `segment_bytes`, with no regard to its fields.
    pub(super) fn send_in_segments(
        &mut self,
        queue: usize,
        readable: &[u8],
        reply_bytes: usize,
        segment_bytes: usize,
    ) -> Sent {
        let (first, reply) = (self.place(readable), self.place(&vec![0xff; reply_bytes + 1]));
        let cut = |start: u64, length: usize, flags| {
            (0..length).step_by(segment_bytes).map(move |offset| {
                (start + offset as u64, segment_bytes.min(length - offset) as u32, flags | NEXT, 0)
            })
        };
        let mut chain: Vec<_> =
            cut(first, readable.len(), 0).chain(cut(reply, reply_bytes + 1, WRITABLE)).collect();
        chain.iter_mut().zip(1..).for_each(|(descriptor, next)| descriptor.3 = next);
        chain.last_mut().unwrap().2 &= !NEXT;
        let table = self.place(&encode(&chain));
        let head = self.offer(queue, (table, 16 * chain.len() as u32, INDIRECT, 0));
        Sent { queue, head, reply: (reply, reply_bytes) }
    }

    pub(super) fn send(&mut self, queue: usize, readable: &[u8], reply_bytes: usize) -> Sent {
        self.send_in_segments(queue, readable, reply_bytes, 60_000)
    }

    /// The status, and the data before it.
    #[track_caller]
    pub(super) fn answer(&self, Sent { queue, head, reply }: &Sent) -> (u8, Vec<u8>) {
        until("an answer", || self.used(*queue).contains(head).then_some(()));
        let mut bytes = self.bytes_at(reply.0, reply.1 + 1);
        (bytes.pop().unwrap(), bytes)
    }

    #[track_caller]
    pub(super) fn call(&mut self, readable: &[u8], reply_bytes: usize) -> (u8, Vec<u8>) {
        let sent = self.send(0, readable, reply_bytes);
        self.answer(&sent)
    }
}
