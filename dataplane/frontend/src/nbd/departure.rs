//! What becomes of the requests that a client leaves behind when it closes its socket.
//!
//! The specification has those before a DISC carried out. Without a DISC the client has given up on
//! them, and may have written newer data on another connection since, so they must not begin.

use std::io;

use zerocopy::FromBytes;

use super::Dialect;
use super::command::{Command, RequestHeader};

/// The most that is kept of one closed connection's requests. It is above what the kernel lets a
/// socket hold by default.
pub(super) const REMAINDER_BYTES_MAX: usize = 64 << 20;

/// Whether a socket's error says only that the client has gone.
pub(super) fn means_departure(cause: &io::Error) -> bool {
    matches!(cause.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

/// Follows `input` from the header at `start`. If it reaches a DISC, returns where the header of
/// the last write, zeroing or flush before that ends, or 0 if there is none.
pub(super) fn find_disconnect(
    input: &[u8],
    mut start: usize,
    size_bytes: u64,
    dialect: &Dialect,
) -> Option<usize> {
    let mut changes_end = 0;
    loop {
        let (header, _) = RequestHeader::read_from_prefix(input.get(start..)?).ok()?;
        let command = header.command(size_bytes, dialect)?;
        if command == Command::Disconnect {
            return Some(changes_end);
        }
        start += size_of::<RequestHeader>();
        if command.is_change() {
            changes_end = start;
        }
        start += command.payload_bytes();
    }
}
