//! The reservation commands and the report, as NVMe lays them out.

use tercet_protocol::{
    HostId, Registrant, ReservationAction, ReservationCommand, ReservationType, Reservations,
};

use super::{Command, Status};

pub(super) const REGISTER: u8 = 0x0d;
pub(super) const REPORT: u8 = 0x0e;
pub(super) const ACQUIRE: u8 = 0x11;
pub(super) const RELEASE: u8 = 0x15;

/// In dword 10.
const IGNORE_KEY: u32 = 1 << 3;
/// The report's header, and each of its entries.
const ENTRY_BYTES: usize = 64;
const NO_CONTROLLER: u16 = 0xffff;

/// What the command's data must have at least. Linux sends two keys with each.
pub(super) fn key_bytes(opcode: u8) -> usize {
    size_of::<u64>() * if opcode == RELEASE { 1 } else { 2 }
}

/// For a Register, Acquire or Release, whose data has [`key_bytes`].
pub(super) fn parse(
    host: HostId,
    command: &Command,
    data: &[u8],
) -> Result<ReservationCommand, Status> {
    use ReservationAction::*;

    // Any number of hosts may give zeros, and would then count as one registrant.
    if host == HostId::default() {
        return Err(Status::SEQUENCE_ERROR);
    }
    let (options, keys) = (command.word(10), data.as_chunks().0);
    let [key, other] =
        [0, 1].map(|index| keys.get(index).map_or(0, |key| u64::from_le_bytes(*key)));
    let checked = (options & IGNORE_KEY == 0).then_some(key);
    let kind = ReservationType::from_number((options >> 8) as u8).ok_or(Status::INVALID_FIELD);
    let action = match (command.opcode, options & 0b111) {
        (REGISTER, 0) => Register { new_key: other },
        (REGISTER, 1) => Unregister { key: checked },
        // Linux's `IOC_PR_REGISTER` unregisters so, and never sends the action above.
        (REGISTER, 2) if other == 0 => Unregister { key: checked },
        (REGISTER, 2) => Replace { key: checked, new_key: other },
        _ if checked.is_none() => return Err(Status::INVALID_FIELD),
        (ACQUIRE, 0) => Acquire { key, kind: kind? },
        // Each preemption aborts what its victims have waiting.
        (ACQUIRE, 1 | 2) => Preempt { key, victim_key: other, kind: kind? },
        (RELEASE, 0) => Release { key, kind: kind? },
        (RELEASE, 1) => Clear { key },
        _ => return Err(Status::INVALID_FIELD),
    };
    let persists = match (command.opcode, options >> 30) {
        (REGISTER, 1) => return Err(Status::INVALID_FIELD),
        (REGISTER, change @ 2..) => Some(change == 3),
        _ => None,
    };
    Ok(ReservationCommand { host, action: Some(action), persists })
}

/// Fills `data` with as much of the extended report as fits. It is for this host and controller.
pub(super) fn report(all: &Reservations, (asker, controller): (HostId, u16), data: &mut [u8]) {
    let mut header = [0; ENTRY_BYTES];
    header[..4].copy_from_slice(&all.generation.to_le_bytes());
    header[4] = all.held.map_or(0, |held| held.kind as u8);
    header[5..7].copy_from_slice(&(all.registrants.len() as u16).to_le_bytes());
    header[9] = all.persists.into();
    let entry = |&Registrant { host, key }: &Registrant| {
        let (mut entry, id) =
            ([0; ENTRY_BYTES], if host == asker { controller } else { NO_CONTROLLER });
        entry[..2].copy_from_slice(&id.to_le_bytes());
        entry[2] = all.is_holder(host).into();
        entry[8..16].copy_from_slice(&key.to_le_bytes());
        entry[16..32].copy_from_slice(&host.0);
        entry
    };
    data.fill(0);
    let entries = [header].into_iter().chain(all.registrants.iter().map(entry));
    for (place, entry) in data.chunks_mut(ENTRY_BYTES).zip(entries) {
        place.copy_from_slice(&entry[..place.len()]);
    }
}
