//! Stands on the path of the fabric's TCP connections: it keeps all that passes, and can harm one
//! TLS record or flip bits of plain data.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

/// With its length. TLS starts after it.
const GREETING_BYTES: usize = 49;
const RECORD_HEADER_BYTES: usize = 5;
/// Only a record that carries a write is this long.
const LONG_RECORD_BYTES: usize = 16_000;

/// Data that a proxy can be told to damage.
pub(crate) const TARGET: [u8; 512] = [0x5a; 512];

/// What happens to a dialer's next long record. Others must follow it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Harm {
    Change,
    Replay,
    Reorder,
    Cut,
}

pub(crate) const HARMS: [Harm; 4] = [Harm::Change, Harm::Replay, Harm::Reorder, Harm::Cut];

#[derive(Default)]
struct Shared {
    connections: AtomicUsize,
    seen: Mutex<Vec<u8>>,
    harm: Mutex<Option<Harm>>,
    /// A bit is flipped in so many more reads that hold [`TARGET`].
    flips: AtomicUsize,
}

pub(crate) struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
}

impl Proxy {
    /// Only a proxy that `follows_records` can harm one, and its connections must be encrypted.
    pub(crate) fn to(target: &str, follows_records: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("tcp:{}", listener.local_addr().unwrap());
        let (target, shared) = (target.replace("tcp:", ""), Arc::<Shared>::default());
        let proxy = Self { address, shared: shared.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                shared.connections.fetch_add(1, Relaxed);
                let Ok(far) = TcpStream::connect(&target) else { continue };
                for (from, to, follows) in [(&near, &far, follows_records), (&far, &near, false)] {
                    let [from, to] = [from, to].map(|end| end.try_clone().unwrap());
                    let shared = shared.clone();
                    to.set_nodelay(true).unwrap();
                    thread::spawn(move || {
                        _ = if follows {
                            shared.follow(&from, &to)
                        } else {
                            shared.copy(&from, &to)
                        };
                        _ = to.shutdown(Shutdown::Both);
                    });
                }
            }
        });
        proxy
    }

    pub(crate) fn harm(&self, harm: Harm) {
        *self.shared.harm.lock().unwrap() = Some(harm);
    }

    /// Returns how many flips were left.
    pub(crate) fn flip_next(&self, count: usize) -> usize {
        self.shared.flips.swap(count, Relaxed)
    }

    pub(crate) fn connections(&self) -> usize {
        self.shared.connections.load(Relaxed)
    }

    pub(crate) fn has_harmed(&self) -> bool {
        self.shared.harm.lock().unwrap().is_none()
    }

    /// Whether any 16 bytes of `data` have passed, either way. At least as much as all of it must have.
    #[track_caller]
    pub(crate) fn has_seen_any_of(&self, data: &[u8]) -> bool {
        let (seen, parts) = (self.shared.seen.lock().unwrap(), data.chunks(16));
        assert!(seen.len() >= data.len(), "the data took another way");
        let parts: HashSet<_> = parts.collect();
        seen.windows(16).any(|window| parts.contains(window))
    }
}

fn read_record(mut from: &TcpStream) -> io::Result<Vec<u8>> {
    let mut record = vec![0; RECORD_HEADER_BYTES];
    from.read_exact(&mut record)?;
    if !(20..=23).contains(&record[0]) {
        return Err(io::Error::other("this is not TLS"));
    }
    record.resize(record.len() + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
    from.read_exact(&mut record[RECORD_HEADER_BYTES..])?;
    Ok(record)
}

impl Shared {
    fn copy(&self, mut from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        let mut piece = [0; 64 << 10];
        while let count @ 1.. = from.read(&mut piece)? {
            self.seen.lock().unwrap().extend(&piece[..count]);
            if self.flips.load(Relaxed) > 0
                && let Some(start) = piece[..count].windows(512).position(|part| part == TARGET)
            {
                self.flips.fetch_sub(1, Relaxed);
                piece[start + 256] ^= 4;
            }
            to.write_all(&piece[..count])?;
        }
        Ok(())
    }

    fn follow(&self, from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
        io::copy(&mut from.take(GREETING_BYTES as u64), &mut to)?;
        loop {
            let mut record = read_record(from)?;
            let is_long = record.len() >= LONG_RECORD_BYTES;
            let harm = self.harm.lock().unwrap().take_if(|_| is_long);
            match harm {
                None => {}
                Some(Harm::Change) => record[LONG_RECORD_BYTES / 2] ^= 1,
                Some(Harm::Replay) => to.write_all(&record)?,
                Some(Harm::Reorder) => to.write_all(&read_record(from)?)?,
                Some(Harm::Cut) => record.truncate(LONG_RECORD_BYTES / 2),
            }
            to.write_all(&record)?;
        }
    }
}
