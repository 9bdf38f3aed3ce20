//! The Connect command, which makes a connection a controller's queue.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::super::{Answer, Command, DEPTH_MAX, NQN_BYTES_MAX, Status};

pub(in super::super) const CONNECT_DATA_BYTES: usize = 1024;
/// The rest are reserved.
pub const CONTROLLER_IDS: RangeInclusive<u16> = 1..=0xffef;

const ANY_CONTROLLER: u16 = 0xffff;
const IN_DATA: u32 = 1 << 16;

#[derive(Clone, Debug)]
pub struct Connect {
    /// 0 for the admin queue.
    pub queue_number: u16,
    pub depth: usize,
    /// For an I/O queue.
    pub controller: u16,
    pub subsystem: String,
    /// The host's NQN. `spdk_nvme_perf` leaves it empty by default.
    pub host: String,
    /// The Host Identifier, which may be all zeros.
    pub host_id: [u8; 16],
    pub(super) keep_alive: Duration,
}

/// Each is its offset, in the command or in the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum ConnectField {
    QueueNumber = 42,
    Depth = 44,
    Controller = IN_DATA | 16,
    Subsystem = IN_DATA | 256,
    Host = IN_DATA | 512,
}

impl From<ConnectField> for Answer {
    fn from(wrong: ConnectField) -> Self {
        Self { status: Status::CONNECT_PARAMETER, ..Self::with(wrong as u32) }
    }
}

impl Connect {
    /// The error also has its cause in words.
    pub fn parse(command: &Command, data: &[u8]) -> Result<Self, (Answer, &'static str)> {
        let data = <&[u8; CONNECT_DATA_BYTES]>::try_from(data).ok();
        let data = data.filter(|_| command.is_connect() && command.word(10) as u16 == 0);
        let data =
            data.ok_or((Status::CONNECT_FORMAT.into(), "its Connect has an unknown format"))?;
        let name = |field: ConnectField| {
            let text =
                std::ffi::CStr::from_bytes_until_nul(&data[usize::from(field as u16)..][..256]);
            let text = text.ok().and_then(|text| text.to_str().ok());
            let shortest = usize::from(field != ConnectField::Host);
            let text = text.filter(|text| (shortest..=NQN_BYTES_MAX).contains(&text.len()));
            text.map(String::from).ok_or((field.into(), "an NQN is 1 to 223 bytes of UTF-8"))
        };
        let connect = Self {
            queue_number: command.queue_number(),
            depth: command.queue_depth(),
            controller: u16::from_le_bytes([data[16], data[17]]),
            subsystem: name(ConnectField::Subsystem)?,
            host: name(ConnectField::Host)?,
            host_id: *data.first_chunk().expect("it is longer"),
            keep_alive: Duration::from_millis(command.word(12).into()),
        };
        if !(2..=DEPTH_MAX).contains(&connect.depth) {
            Err((ConnectField::Depth.into(), "a queue has 2 to 128 entries"))
        } else if connect.queue_number == 0 && connect.controller != ANY_CONTROLLER {
            Err((ConnectField::Controller.into(), "it asks for a static controller"))
        } else {
            Ok(connect)
        }
    }
}
