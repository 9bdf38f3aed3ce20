//! Clients that write and read without pause, and know what each sector must hold.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use super::nbd::{Client, FLUSH, FUA, READ, Request, WRITE};
use super::until;

const SECTOR: usize = 512;
const BLOCK: usize = 8 * SECTOR;
const CLIENTS: usize = 4;

/// What a client does when its connection ends.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnClose {
    Fail,
    Resend,
    Stop,
}

/// The numbers of a block's last writes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Writes {
    pub durable: u64,
    pub acknowledged: u64,
    pub sent: u64,
}

pub(crate) struct WriteHistory(Vec<Writes>);

/// Each sector names its address and its write, throughout. Write 0 is zeros.
fn sector(address: usize, number: u64) -> Vec<u8> {
    let address = if number == 0 { 0 } else { address as u64 };
    [address, number].map(u64::to_le_bytes).as_flattened().repeat(SECTOR / 16)
}

fn block(index: usize, number: u64) -> Vec<u8> {
    (index * BLOCK..).step_by(SECTOR).take(8).flat_map(|address| sector(address, number)).collect()
}

impl WriteHistory {
    /// Each sector must hold the write that `oldest` picks, or a later one.
    #[track_caller]
    pub(crate) fn check(&self, image: &[u8], oldest: fn(&Writes) -> u64) {
        for (index, found) in image[..self.0.len() * BLOCK].chunks(SECTOR).enumerate() {
            let (writes, number) =
                (&self.0[index / 8], u64::from_le_bytes(found[8..16].try_into().unwrap()));
            assert!(
                (oldest(writes)..=writes.sent).contains(&number),
                "sector {index} has write {number}, of {writes:?}"
            );
            assert_eq!(found, sector(index * SECTOR, number), "sector {index}");
        }
    }

    #[track_caller]
    pub(crate) fn check_acknowledged(&self, image: &[u8]) {
        self.check(image, |writes| writes.acknowledged);
    }
}

#[derive(Default)]
struct Shared {
    is_over: AtomicBool,
    answers: AtomicU64,
}

pub(crate) struct Load {
    shared: Arc<Shared>,
    clients: Vec<JoinHandle<Vec<Writes>>>,
}

impl Load {
    /// On the first `bytes` of the volume, which must hold zeros.
    pub(crate) fn start(socket: &str, bytes: usize, on_close: OnClose) -> Self {
        let (shared, share) = (Arc::<Shared>::default(), bytes / BLOCK / CLIENTS);
        let start = |index: usize| {
            let (client, socket, shared) = (Client::connect(socket), socket.into(), shared.clone());
            let worker = Worker { client, socket, on_close, shared };
            thread::spawn(move || worker.run(index * share..(index + 1) * share))
        };
        let clients = (0..CLIENTS).map(start).collect();
        Self { shared, clients }
    }

    pub(crate) fn answers(&self) -> u64 {
        self.shared.answers.load(Relaxed)
    }

    #[track_caller]
    pub(crate) fn await_answers(&self, count: u64) {
        let wanted = self.answers() + count;
        until("the load to go on", || {
            assert!(!self.clients.iter().any(JoinHandle::is_finished), "a client has failed");
            (self.answers() >= wanted).then_some(())
        });
    }

    #[track_caller]
    pub(crate) fn finish(self) -> WriteHistory {
        self.shared.is_over.store(true, Relaxed);
        WriteHistory(self.clients.into_iter().flat_map(|client| client.join().unwrap()).collect())
    }
}

struct Worker {
    client: Client,
    socket: String,
    on_close: OnClose,
    shared: Arc<Shared>,
}

impl Worker {
    fn run(mut self, blocks: Range<usize>) -> Vec<Writes> {
        let mut dice = fastrand::Rng::with_seed(blocks.start as u64);
        let mut history = vec![Writes::default(); blocks.len()];
        while !self.shared.is_over.load(Relaxed) {
            let index = dice.usize(blocks.clone());
            let writes = &mut history[index - blocks.start];
            let request = |kind| Request::new(kind, index * BLOCK, BLOCK);
            let answer = match dice.u8(..100) {
                0 => self.call(Request::new(FLUSH, 0, 0), &[]).map(|_| {
                    history.iter_mut().for_each(|writes| writes.durable = writes.acknowledged);
                }),
                1..35 => self.call(request(READ), &[]).map(|found| {
                    assert!(
                        found == block(index, writes.acknowledged),
                        "block {index} is not {writes:?}"
                    );
                }),
                chance => {
                    let flags = if chance == 99 { FUA } else { 0 };
                    writes.sent += 1;
                    self.call(Request { flags, ..request(WRITE) }, &block(index, writes.sent)).map(
                        |_| {
                            writes.acknowledged = writes.sent;
                            writes.durable =
                                if flags == FUA { writes.sent } else { writes.durable };
                        },
                    )
                }
            };
            if answer.is_none() {
                break;
            }
            self.shared.answers.fetch_add(1, Relaxed);
        }
        history
    }

    fn call(&mut self, request: Request, payload: &[u8]) -> Option<Vec<u8>> {
        loop {
            match (self.attempt(request, payload), self.on_close) {
                (Ok(data), _) => return Some(data),
                (Err(cause), OnClose::Fail) => panic!("the connection ended: {cause}"),
                (Err(_), OnClose::Stop) => return None,
                (Err(_), OnClose::Resend) => {
                    self.client = until("the relay", || Client::open(&self.socket, "").ok());
                }
            }
        }
    }

    fn attempt(&mut self, request: Request, payload: &[u8]) -> io::Result<Vec<u8>> {
        self.client.send(request, payload)?;
        assert_eq!(self.client.reply()?, (0, 0), "the answer to {request:?}");
        self.client.take(if request.kind == READ { BLOCK } else { 0 })
    }
}
