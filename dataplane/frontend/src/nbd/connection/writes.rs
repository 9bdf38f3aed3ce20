//! Submits the pieces of a connection's writes and zeroings, or holds those that lack space.

use tercet_memory::Buffer;
use tercet_protocol::{REGION_BYTES, Request};

use super::super::command::{Command, Extent};
use super::Connection;
use crate::Admission;
use crate::admission::Stall;

impl Connection {
    /// Takes the next `length` bytes of a write from the input.
    pub(super) fn write_piece(
        &mut self,
        admission: &mut Admission<'_>,
        slot: u16,
        mut extent: Extent,
        fua: bool,
        length: usize,
    ) -> Result<(), Stall> {
        let data = &self.state.input[self.state.unparsed.start..][..length];
        match admission.admit_write(extent.offset, length) {
            Ok(mut buffer) => {
                buffer.copy_from_slice(data);
                self.submit_write(admission, slot, extent, fua, buffer.freeze());
            }
            Err(Stall::Space) => {
                // The last piece may overtake this one, which therefore needs its own FUA.
                self.state.held_writes.hold_write(
                    slot,
                    extent.take(length as u32).offset,
                    data,
                    fua,
                )?;
                self.go_on(slot, (extent.length > 0).then_some(Command::Write { extent, fua }));
            }
            Err(stall) => return Err(stall),
        }
        self.state.unparsed.start += length;
        Ok(())
    }

    pub(super) fn zero_piece(
        &mut self,
        admission: &mut Admission<'_>,
        slot: u16,
        mut extent: Extent,
        punch: bool,
        fua: bool,
    ) -> Result<(), Stall> {
        let to_boundary = REGION_BYTES - (extent.offset % u64::from(REGION_BYTES)) as u32;
        let Extent { offset, length } = extent.take(extent.length.min(to_boundary));
        let rest = (extent.length > 0).then_some(Command::Zero { extent, punch, fua });
        match admission.admit_zero(offset, length, punch) {
            Ok(()) => {
                let fua = fua && rest.is_none();
                self.submit(admission, slot, Request::Zero { offset, length, punch, fua }, rest);
            }
            Err(Stall::Space) => {
                self.state.held_writes.hold_zero(slot, offset, length, punch, fua)?;
                self.go_on(slot, rest);
            }
            Err(stall) => return Err(stall),
        }
        Ok(())
    }

    pub(super) fn submit_write(
        &mut self,
        admission: &mut Admission<'_>,
        slot: u16,
        mut extent: Extent,
        fua: bool,
        payload: Buffer,
    ) {
        let offset = extent.take(payload.len() as u32).offset;
        let rest = (extent.length > 0).then_some(Command::Write { extent, fua });
        // Durability is cumulative, so FUA on the last piece covers them all.
        let fua = fua && rest.is_none();
        self.submit(admission, slot, Request::Write { offset, payload, fua }, rest);
    }

    pub(super) fn resume_parked(&mut self, admission: &mut Admission<'_>) -> bool {
        let mut worked = false;
        while let Some((slot, admitted)) = self.state.held_writes.resume(admission) {
            match admitted {
                Ok(request) => admission.submit(self.tags.of(slot.into()), request),
                Err(error) => self.complete(slot.into(), Err(error)),
            }
            worked = true;
        }
        worked
    }
}
