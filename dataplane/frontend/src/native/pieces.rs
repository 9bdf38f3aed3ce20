//! Which of a native client's messages begin a request, for the cap on their number.

use tercet_native::{Command, Request};

/// A longer request counts once for each so many pieces. With data that is 32 MiB, NBD's longest.
const PIECES_MAX: u32 = 256;

/// A client marks the further pieces of a request. It is believed only where the library would have
/// cut one, so that the mark cannot take small requests past the cap.
#[derive(Debug, Default)]
pub(super) struct Pieces {
    /// The command and the offset with which the last request can go on.
    expected: Option<(Command, u64)>,
    count: u32,
}

impl Pieces {
    #[inline]
    pub(super) fn begins_request(&mut self, piece: Request) -> bool {
        let Request { command, offset, length, is_continuation, .. } = piece;
        let goes_on = is_continuation && self.expected == Some((command, offset));
        self.count = if goes_on { self.count + 1 } else { 1 };
        self.expected = (length == command.length_max() && self.count < PIECES_MAX)
            .then_some((command, offset + u64::from(length)));
        !goes_on && command != Command::Flush
    }
}

#[cfg(test)]
mod tests {
    use tercet_protocol::CHUNK_BYTES;

    use super::*;

    /// How many of 512 reads count.
    fn counted(length: u32, stride: u32, is_continuation: bool) -> usize {
        let (mut pieces, command) = (Pieces::default(), Command::Read);
        let read =
            |id| Request { id, command, offset: id * u64::from(stride), length, is_continuation };
        (0..512).filter(|&id| pieces.begins_request(read(id))).count()
    }

    #[test]
    fn only_marked_pieces_that_follow_a_whole_one_are_free() {
        assert_eq!(counted(CHUNK_BYTES, CHUNK_BYTES, true), 2);
        assert_eq!(counted(CHUNK_BYTES, CHUNK_BYTES, false), 512);
        assert_eq!(counted(CHUNK_BYTES, 2 * CHUNK_BYTES, true), 512);
        assert_eq!(counted(4096, 4096, true), 512);
    }
}
