//! NVMe's commands, statuses and fields.

use std::ops::Range;

pub(crate) const TRANSFER_MAX: usize = 1 << 20;
/// The most that the target asks for with one R2T.
pub(crate) const PART: usize = 128 << 10;
pub(crate) const IN_CAPSULE_MAX: usize = 16 << 10;

/// Statuses, each with "do not retry" if a host must get it so.
pub(crate) mod code {
    pub(crate) const DO_NOT_RETRY: u16 = 0x4000;
    pub(crate) const INVALID_OPCODE: u16 = DO_NOT_RETRY | 0x01;
    pub(crate) const INVALID_FIELD: u16 = DO_NOT_RETRY | 0x02;
    pub(crate) const INTERNAL_ERROR: u16 = 0x06;
    pub(crate) const FAILED_FUSED: u16 = DO_NOT_RETRY | 0x09;
    pub(crate) const MISSING_FUSED: u16 = DO_NOT_RETRY | 0x0a;
    pub(crate) const INVALID_NAMESPACE: u16 = DO_NOT_RETRY | 0x0b;
    pub(crate) const OUT_OF_SEQUENCE: u16 = DO_NOT_RETRY | 0x0c;
    pub(crate) const SGL_LENGTH: u16 = DO_NOT_RETRY | 0x0f;
    pub(crate) const SGL_TYPE: u16 = DO_NOT_RETRY | 0x11;
    pub(crate) const ATOMIC_UNIT_EXCEEDED: u16 = DO_NOT_RETRY | 0x14;
    pub(crate) const SGL_OFFSET: u16 = DO_NOT_RETRY | 0x16;
    pub(crate) const WRITE_PROTECTED: u16 = DO_NOT_RETRY | 0x20;
    pub(crate) const TRANSIENT_TRANSPORT_ERROR: u16 = 0x22;
    pub(crate) const OUT_OF_RANGE: u16 = DO_NOT_RETRY | 0x80;
    pub(crate) const CONFLICT: u16 = DO_NOT_RETRY | 0x83;
    pub(crate) const TOO_MANY_EVENT_REQUESTS: u16 = DO_NOT_RETRY | 0x105;
    pub(crate) const INVALID_LOG_PAGE: u16 = DO_NOT_RETRY | 0x109;
    pub(crate) const INCOMPATIBLE_FORMAT: u16 = DO_NOT_RETRY | 0x180;
    pub(crate) const BUSY: u16 = 0x181;
    pub(crate) const INVALID_PARAMETER: u16 = DO_NOT_RETRY | 0x182;
    /// An invalid parameter that may become valid: a volume or a controller that is not there.
    pub(crate) const NOT_FOUND: u16 = 0x182;
    pub(crate) const INVALID_HOST: u16 = DO_NOT_RETRY | 0x184;
    pub(crate) const AUTHENTICATION_REQUIRED: u16 = DO_NOT_RETRY | 0x191;
    pub(crate) const WRITE_FAULT: u16 = DO_NOT_RETRY | 0x280;
    pub(crate) const MISCOMPARE: u16 = DO_NOT_RETRY | 0x285;

    /// No status: the target has sent AUTH_Failure1. The low byte is its explanation.
    pub(crate) const AUTHENTICATION_FAILURE: u16 = 0x8000;
    pub(crate) const WRONG_SECRET: u16 = AUTHENTICATION_FAILURE | 1;
    /// No status: the host has not accepted the controller's proof.
    pub(crate) const WRONG_CONTROLLER: u16 = 0x8100;
}

pub(crate) mod property {
    pub(crate) const CAPABILITIES: usize = 0;
    pub(crate) const VERSION: usize = 0x08;
    pub(crate) const CONFIGURATION: usize = 0x14;
    pub(crate) const STATUS: usize = 0x1c;

    /// With 64-byte commands and 16-byte completions.
    pub(crate) const ENABLED: usize = 0x0046_0001;
    pub(crate) const SHUT_DOWN: usize = ENABLED | 1 << 14;
}

/// The actions of Reservation Register, Acquire and Release.
pub(crate) mod reservation {
    pub(crate) const REGISTER: usize = 0;
    pub(crate) const UNREGISTER: usize = 1;
    pub(crate) const REPLACE: usize = 2;
    pub(crate) const ACQUIRE: usize = 0;
    pub(crate) const PREEMPT: usize = 1;
    pub(crate) const PREEMPT_AND_ABORT: usize = 2;
    pub(crate) const RELEASE: usize = 0;
    pub(crate) const CLEAR: usize = 1;
    pub(crate) const IGNORE_KEY: usize = 8;
}

pub(crate) const QUEUE_COUNT: usize = 0x07;
pub(crate) const EVENT_MASK: usize = 0x0b;
pub(crate) const OPTIMIZED: u8 = 1;

pub(crate) fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

pub(crate) fn put(field: &mut [u8], value: usize) {
    field.copy_from_slice(&value.to_le_bytes()[..field.len()]);
}

/// Without its padding.
pub(crate) fn text(field: &[u8]) -> &str {
    str::from_utf8(field).unwrap().trim_end_matches(['\0', ' '])
}

#[derive(Clone)]
pub(crate) struct Command {
    pub entry: [u8; 64],
    /// For the target.
    pub data: Vec<u8>,
}

impl Command {
    pub(crate) fn new(opcode: usize) -> Self {
        Self { entry: [0; 64], data: Vec::new() }.with(0..1, opcode).with(1..2, 0x40).transfer(0)
    }

    pub(crate) fn with(mut self, field: Range<usize>, value: usize) -> Self {
        put(&mut self.entry[field], value);
        self
    }

    /// So many bytes move in PDUs of their own.
    pub(crate) fn transfer(self, length: usize) -> Self {
        self.with(32..36, length).with(39..40, 0x5a)
    }

    /// In the capsule, if it fits.
    pub(crate) fn carrying(self, data: &[u8]) -> Self {
        let command = Self { data: data.into(), ..self.transfer(data.len()) };
        if data.len() <= IN_CAPSULE_MAX { command.with(39..40, 0x01) } else { command }
    }

    /// Its data waits for an R2T.
    pub(crate) fn solicited(self) -> Self {
        self.with(39..40, 0x5a)
    }

    pub(super) fn is_in_capsule(&self) -> bool {
        self.entry[39] != 0x5a
    }

    pub(crate) fn namespace(self, id: usize) -> Self {
        self.with(4..8, id)
    }

    fn on_blocks(opcode: usize, offset: usize, length: usize) -> Self {
        Self::new(opcode).namespace(1).with(40..48, offset / 512).with(48..50, length / 512 - 1)
    }

    pub(crate) fn flush() -> Self {
        Self::new(0).namespace(1)
    }

    pub(crate) fn write(offset: usize, data: &[u8]) -> Self {
        Self::on_blocks(1, offset, data.len()).carrying(data)
    }

    pub(crate) fn read(offset: usize, length: usize) -> Self {
        Self::on_blocks(2, offset, length).transfer(length)
    }

    pub(crate) fn write_zeroes(offset: usize, length: usize) -> Self {
        Self::on_blocks(8, offset, length)
    }

    pub(crate) fn fua(self) -> Self {
        self.with(51..52, 0x40)
    }

    /// Each range is an offset and a length.
    pub(crate) fn deallocate(ranges: &[(usize, usize)]) -> Self {
        let mut list = vec![0; 16 * ranges.len()];
        for (entry, (offset, length)) in list.chunks_mut(16).zip(ranges) {
            put(&mut entry[4..8], length / 512);
            put(&mut entry[8..], offset / 512);
        }
        Self::new(9).namespace(1).with(40..44, ranges.len() - 1).with(44..48, 4).carrying(&list)
    }

    pub(crate) fn compare(offset: usize, data: &[u8]) -> Self {
        Self::on_blocks(5, offset, data.len()).carrying(data)
    }

    /// For one block, which is zeros after the number that it starts with.
    pub(crate) fn compare_and_write(offset: usize, numbers: [usize; 2]) -> [Self; 2] {
        let [old, new] = numbers.map(|number| [&number.to_le_bytes()[..], &[0; 504]].concat());
        [Self::compare(offset, &old).with(1..2, 0x41), Self::write(offset, &new).with(1..2, 0x42)]
    }

    fn with_keys(opcode: usize, action: usize, keys: &[usize]) -> Self {
        let data = Vec::from_iter(keys.iter().flat_map(|key| key.to_le_bytes()));
        Self::new(opcode).namespace(1).with(40..41, action).carrying(&data)
    }

    /// The keys are the present one and the new one.
    pub(crate) fn register(action: usize, keys: [usize; 2]) -> Self {
        Self::with_keys(0x0d, action, &keys)
    }

    /// The keys are its own and the one to preempt.
    pub(crate) fn acquire(action: usize, kind: usize, keys: [usize; 2]) -> Self {
        Self::with_keys(0x11, action, &keys).with(41..42, kind)
    }

    pub(crate) fn release(action: usize, kind: usize, key: usize) -> Self {
        Self::with_keys(0x15, action, &[key]).with(41..42, kind)
    }

    /// In the extended form.
    pub(crate) fn report(length: usize) -> Self {
        Self::new(0x0e).namespace(1).with(40..44, length / 4 - 1).with(44..48, 1).transfer(length)
    }

    pub(crate) fn get_log(page: usize, offset: usize, length: usize) -> Self {
        let command = Self::new(0x02).namespace(0xffff_ffff).transfer(length);
        command.with(40..41, page).with(42..46, length / 4 - 1).with(48..56, offset)
    }

    pub(crate) fn identify(structure: usize, namespace: usize) -> Self {
        Self::new(0x06).namespace(namespace).with(40..41, structure).transfer(4096)
    }

    pub(crate) fn set_feature(feature: usize, value: usize) -> Self {
        Self::new(0x09).with(40..41, feature).with(44..48, value)
    }

    pub(crate) fn get_feature(feature: usize) -> Self {
        Self::new(0x0a).with(40..41, feature)
    }

    pub(crate) fn event_request() -> Self {
        Self::new(0x0c)
    }

    pub(crate) fn keep_alive() -> Self {
        Self::new(0x18)
    }

    pub(crate) fn fabrics(kind: usize) -> Self {
        Self::new(0x7f).with(4..5, kind)
    }

    pub(crate) fn authentication_send(message: &[u8]) -> Self {
        Self::fabrics(5).with(41..44, 0xe9_0101).with(44..48, message.len()).carrying(message)
    }

    pub(crate) fn authentication_receive(length: usize) -> Self {
        Self::fabrics(6).with(41..44, 0xe9_0101).with(44..48, length).transfer(length)
    }

    pub(crate) fn set_property(offset: usize, value: usize) -> Self {
        Self::fabrics(0).with(44..48, offset).with(48..56, value)
    }

    pub(crate) fn get_property(offset: usize) -> Self {
        let is_wide = offset == property::CAPABILITIES;
        Self::fabrics(4).with(40..41, is_wide.into()).with(44..48, offset)
    }
}
