//! What a well-behaved host might send.

use fastrand::Rng;
use tercet_frontend::nvme::tcp::Digests;

use super::command::{Command, EVENT_MASK, property, put};
use super::target::VOLUME_BYTES;
use super::{Kind, Mode, pdu};

pub(super) fn connect(queue: usize) -> Command {
    let mut data = [0; 1024];
    data[..18].fill(0xff);
    data[256..266].copy_from_slice(b"nqn.volume");
    data[512..735].fill(b'h');
    Command::fabrics(1).with(42..44, queue).with(44..46, 31).carrying(&data)
}

fn admin_command(dice: &mut Rng) -> Command {
    let feature = dice.choice([1, 2, 4, 5, 6, 7, 0x0a, 0x0b, 0x0f, 0x81, 0x82]).unwrap();
    match dice.u8(..14) {
        0 => Command::get_property(dice.choice([0, 0x08, 0x14, 0x1c]).unwrap()),
        1 => {
            let value = dice.choice([0, 0x11, property::ENABLED, property::SHUT_DOWN]).unwrap();
            Command::set_property(property::CONFIGURATION, value)
        }
        2 | 3 => Command::identify(dice.usize(..8), dice.usize(..2)),
        4..7 => {
            let page = dice.choice([1, 2, 3, 4, 0x0c, 0x70, 0x80]).unwrap();
            Command::get_log(page, dice.choice([0, 0, 8, 1024]).unwrap(), 4 << dice.u8(..17))
        }
        7 => Command::set_feature(feature, dice.choice([0, 1, 0x7_0007, 0xffff_ffff]).unwrap()),
        8 if feature == 0x81 => Command::get_feature(feature).with(44..48, 1).transfer(16),
        8 => Command::get_feature(feature).namespace(dice.usize(..2)),
        9 => Command::set_feature(EVENT_MASK, 0x8000_0900),
        10..13 => Command::event_request(),
        _ => Command::new(dice.choice([0x08, 0x18]).unwrap()),
    }
}

fn authentication_command(dice: &mut Rng) -> Command {
    // It offers SHA-256 and the NULL group.
    let mut negotiate = [0; 72];
    negotiate[7..13].copy_from_slice(&[1, 1, 0, 1, 1, 1]);
    match dice.bool() {
        true => Command::authentication_send(&negotiate),
        false => Command::authentication_receive(4 << dice.u8(..12)),
    }
}

fn io_command(dice: &mut Rng) -> Command {
    let mut range = |blocks_max: usize| {
        let blocks = dice.usize(1..=blocks_max);
        // Now and then, past the end.
        (dice.usize(..VOLUME_BYTES / 512 - blocks + 20) * 512, blocks * 512)
    };
    let (short, long, other) = (range(2), range(300), range(100));
    let (action, kind, keys) =
        (dice.usize(..3), dice.usize(1..7), [(); 2].map(|()| dice.usize(..3)));
    match dice.u8(..14) {
        8 => Command::compare(short.0, &vec![(short.0 / 512) as u8 | 1; short.1]),
        9 | 10 => Command::register(action | (8 * dice.usize(..2)), keys),
        11 => Command::acquire(action, kind, keys),
        12 => Command::release(action, kind, keys[0]),
        13 => Command::report(4 << dice.u8(..8)),
        0 => Command::flush(),
        1 | 2 => Command::read(long.0, long.1),
        3 => Command::write_zeroes(long.0, long.1).with(51..52, dice.choice([0, 2, 0x40]).unwrap()),
        4 => Command::deallocate(&[other, short, long][..dice.usize(1..4)]),
        _ => Command::write(
            short.0,
            &std::iter::repeat_with(|| dice.u8(..)).take(short.1).collect::<Vec<_>>(),
        ),
    }
}

/// The two halves of a Compare and Write, which finds what it expects unless that is overwritten.
fn fused_pair(dice: &mut Rng) -> [Command; 2] {
    let block = dice.usize(..4);
    let compare = Command::compare(block * 512, &[block as u8 | 1; 512]);
    [compare.with(1..2, 0x41), Command::write(block * 512, &[dice.u8(..); 512]).with(1..2, 0x42)]
}

/// The data for an R2T, in one PDU or two.
fn data_pdus(digests: Digests, command: &Command, tag: usize, dice: &mut Rng) -> Vec<Vec<u8>> {
    let piece_bytes = command.data.len() / dice.usize(1..3);
    let piece = |(index, data): (usize, &[u8])| {
        let mut fields = [&command.entry[2..4], &[0; 14]].concat();
        for (field, value) in [(2..4, tag), (4..8, index * piece_bytes), (8..12, data.len())] {
            put(&mut fields[field], value);
        }
        pdu::frame(digests, pdu::HOST_DATA, &fields, data)
    };
    command.data.chunks(piece_bytes).enumerate().map(piece).collect()
}

pub fn example(dice: &mut Rng) -> Vec<u8> {
    let first = dice.u8(..);
    let Mode { mut kind, digests, is_pipelined, needs_key, .. } = Mode::of(first);
    let mut bytes = vec![first];
    let (start, length) = match kind {
        Kind::TcpGreeting => (vec![0, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, dice.u8(..4)], 128),
        Kind::RdmaGreeting => (vec![0, 0, dice.u8(..6), 0, 128, 0, dice.u8(..140)], 32),
        _ => (Vec::new(), 0),
    };
    if length > 0 {
        bytes.extend(start);
        bytes.resize(1 + length + dice.usize(..20), 0);
        return bytes;
    }
    let mut second = None;
    for id in 0..dice.usize(1..24) {
        let mut command = match kind {
            Kind::Unconnected => {
                kind = if dice.bool() { Kind::Io } else { Kind::Admin };
                connect((kind == Kind::Io).into())
            }
            _ if needs_key && dice.bool() => authentication_command(dice),
            Kind::Admin => admin_command(dice),
            _ if second.is_some() => second.take().unwrap(),
            _ if dice.u8(..8) == 0 => {
                let [compare, write] = fused_pair(dice);
                second = Some(write);
                compare
            }
            _ => io_command(dice),
        }
        .with(2..4, id);
        // Most changes of a stream hit its data, and a digest would hide the others.
        if dice.u8(..6) == 0 {
            command.entry[dice.usize(..52)] ^= 1 << dice.u8(..8);
        }
        let is_solicited =
            !command.data.is_empty() && !is_pipelined && second.is_none() && dice.u8(..3) == 0;
        let command = if is_solicited { command.solicited() } else { command };
        bytes.extend(pdu::capsule(digests, &command));
        if is_solicited {
            bytes.extend(data_pdus(digests, &command, 0, dice).concat());
        }
    }
    bytes
}
