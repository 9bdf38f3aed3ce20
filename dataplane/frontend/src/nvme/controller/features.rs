//! Get Features and Set Features.

use std::time::Duration;

use super::super::{Answer, Command, Status};
use super::logs::temperature;
use super::reservations::{NOTIFICATION_MASK, Notifications, check_namespace};
use super::{Controller, SET_FEATURES, Subject};

const ARBITRATION: u8 = 0x01;
const POWER_MANAGEMENT: u8 = 0x02;
const TEMPERATURE_THRESHOLD: u8 = 0x04;
const ERROR_RECOVERY: u8 = 0x05;
const WRITE_CACHE: u8 = 0x06;
const QUEUE_COUNT: u8 = 0x07;
const WRITE_ATOMICITY: u8 = 0x0a;
const EVENTS: u8 = 0x0b;
const KEEP_ALIVE: u8 = 0x0f;
const HOST_ID: u8 = 0x81;

/// In dword 10.
pub(super) const SELECT: u32 = 0b111 << 8;
pub(super) const SAVE: u32 = 1 << 31;
/// In dword 11.
const LONG_HOST_ID: u32 = 1;
const UNDER_TEMPERATURE: u32 = 1 << 20;

impl Command {
    /// A host opens its I/O queues right after this is answered.
    pub fn asks_for_queues(&self) -> bool {
        self.opcode == SET_FEATURES && self.word(10) as u8 == QUEUE_COUNT
    }
}

impl Controller {
    pub(super) fn get_feature(&self, command: &Command) -> Result<Answer, Status> {
        Ok(Answer::with(match (command.word(10) as u8, &self.subject) {
            // It has no defaults or saved values to select, as ONCS says.
            _ if command.word(10) & SELECT != 0 => return Err(Status::INVALID_FIELD),
            (EVENTS, _) => self.events.enabled,
            (KEEP_ALIVE, _) => self.keep_alive.as_millis() as u32,
            (_, Subject::Discovery(_)) => return Err(Status::INVALID_FIELD),
            (QUEUE_COUNT, _) => u32::from(self.io_queues - 1) * 0x1_0001,
            (WRITE_CACHE, Subject::Volume(namespace)) if namespace.has_volatile_cache => 1,
            // A burst without limit.
            (ARBITRATION, _) => 0b111,
            (TEMPERATURE_THRESHOLD, _) => match command.word(11) & !0xffff {
                0 => temperature::WARNING.into(),
                UNDER_TEMPERATURE => temperature::LOW.into(),
                _ => return Err(Status::INVALID_FIELD),
            },
            (POWER_MANAGEMENT | ERROR_RECOVERY | WRITE_ATOMICITY, _) => 0,
            (NOTIFICATION_MASK, _) => check_namespace(command).map(|()| self.notifications.mask)?,
            (HOST_ID, _) if command.word(11) & LONG_HOST_ID != 0 => {
                return Ok(Answer { data: self.host_id.into(), ..Answer::default() });
            }
            _ => return Err(Status::INVALID_FIELD),
        }))
    }

    pub(super) fn set_feature(&mut self, command: &Command) -> Result<Answer, Status> {
        let (present, value) = (self.get_feature(command)?.result, command.word(11));
        match command.word(10) as u8 {
            _ if command.word(10) & SAVE != 0 => return Err(Status::NOT_SAVEABLE),
            EVENTS => self.events.enabled = value,
            KEEP_ALIVE => self.keep_alive = Duration::from_millis(value.into()),
            QUEUE_COUNT if self.has_had_io_queues => return Err(Status::SEQUENCE_ERROR),
            QUEUE_COUNT => {
                // Both are one less than the count.
                let (submission, completion) = (value as u16, (value >> 16) as u16);
                if submission.max(completion) == u16::MAX {
                    return Err(Status::INVALID_FIELD);
                }
                self.io_queues = self.io_queues_max.min(submission.min(completion) + 1);
                return self.get_feature(command);
            }
            NOTIFICATION_MASK => self.notifications.mask = value & Notifications::KINDS,
            HOST_ID => return Err(Status::SEQUENCE_ERROR),
            TEMPERATURE_THRESHOLD if u64::from(value as u16) == present => {}
            _ if u64::from(value) == present => {}
            _ => return Err(Status::NOT_CHANGEABLE),
        }
        Ok(Answer::default())
    }
}
