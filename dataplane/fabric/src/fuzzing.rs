//! Feeds arbitrary bytes to each of the fabric's parsers, as a peer could. None may panic.

use std::io::Write;
use std::os::unix::net::UnixStream;

use tercet_memory::{BUFFER_BYTES_MAX, Pool};

use crate::{Connection, Error, Message, Poller};

pub use crate::setup::fuzz_handshake as handshake;
pub use crate::shm::fuzz_rings as shm_rings;
pub use crate::tls::{Record, fuzz_records as tls_records};
#[cfg(feature = "verbs")]
pub use crate::verbs::fuzz_frames as verbs_frames;

/// The stream arrives in pieces of `piece_bytes`, and then ends. Returns its messages, and how it
/// ended.
pub fn tcp_stream(
    stream: &[u8],
    piece_bytes: usize,
    poller: &mut Poller,
    pool: &Pool,
) -> (Vec<Message>, Error) {
    let (near, far) = UnixStream::pair().expect("there are descriptors");
    let mut endpoint =
        Connection::over_stream(far.into()).attach(poller, pool.clone()).expect("it is a socket");
    let (mut pieces, mut near, mut messages) = (stream.chunks(piece_bytes), Some(near), Vec::new());
    loop {
        match pieces.next().zip(near.as_mut()) {
            Some((piece, near)) => near.write_all(piece).expect("the last piece was taken"),
            None => near = None,
        }
        poller.poll();
        loop {
            match endpoint.receive() {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(error) => return (messages, error),
            }
            let length =
                messages.last().and_then(|last| last.payload.as_ref()).map(|payload| payload.len());
            assert!(length.is_none_or(|length| (1..=BUFFER_BYTES_MAX).contains(&length)));
            // Far fewer than the pool has of any size.
            if messages.len() == 32 {
                return (messages, Error::Closed);
            }
        }
    }
}
