//! A peer that sends any frames.

use tercet_memory::BUFFER_BYTES_MAX;
use zerocopy::FromBytes;

use super::credits::{CONTROL_CREDITS, Credits, DATA_CREDITS};
use super::frame::{CREDIT, Content, FRAME_BYTES, Frame};

/// Each frame is followed by 12 bytes and the count of those that came with it. Returns how many
/// were taken before one was refused.
pub fn fuzz_frames(bytes: &[u8]) -> usize {
    let (mut credits, mut posted) = (Credits::new(), 1);
    let accepted = bytes.chunks_exact(FRAME_BYTES + 13).take_while(|message| {
        let (frame, rest) = Frame::read_from_prefix(message).expect("it is longer");
        let rest = &rest[..usize::from(rest[12]) % 13];
        let Ok((content, _)) = frame.content(rest).and_then(|content| {
            Ok((content, credits.receive(frame.grants, frame.kind == CREDIT)?))
        }) else {
            return false;
        };
        assert!(posted > 0, "a message without a receive was taken");
        match content {
            Content::Credit => {}
            Content::Eager { length } => assert_eq!(length, rest.len()),
            Content::Rendezvous { length, .. } => assert!((1..=BUFFER_BYTES_MAX).contains(&length)),
        }
        posted -= 1;
        // The header's bytes are free, so they decide what this side does next.
        if frame.header[0] % 2 == 0 {
            posted = usize::from(DATA_CREDITS + CONTROL_CREDITS);
            credits.note_posted(posted);
        }
        if (frame.header[1] % 2 == 0 && credits.take_for_data()) || credits.take_for_control() {
            credits.announce();
        }
        true
    });
    accepted.count()
}
