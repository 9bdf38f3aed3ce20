//! Unmeasured passes over the volume, before and after the runs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use tercet_client::SECTOR_BYTES;
use tercet_control::config::Size;

use super::content;
use super::history::WriteHistory;
use super::queue::{Operation, Queue, Slots};
use super::target::Target;
use crate::progress;

const STEP_BYTES: u64 = 1 << 20;
/// How often a wait looks for an interruption.
const SLEEP_MAX: Duration = Duration::from_millis(100);

/// A queue with one slot.
struct Blocking<'a> {
    target: &'a Target,
    queue: Box<dyn Queue>,
}

impl<'a> Blocking<'a> {
    fn open(target: &'a Target, bytes: u64) -> Result<Self> {
        Ok(Self { target, queue: target.queue(Slots { count: 1, bytes: bytes as usize })? })
    }

    fn call(&mut self, operation: Operation) -> Result<&[u8]> {
        self.queue.submit(0, operation);
        let began = Instant::now();
        loop {
            // A flush after a fill may have gigabytes to write.
            let silence =
                if operation == Operation::Flush { Duration::ZERO } else { began.elapsed() };
            self.target.check_silence(silence)?;
            if let Some((_, result)) = self.queue.poll(SLEEP_MAX)? {
                result.with_context(|| format!("{operation:?} failed"))?;
                return Ok(self.queue.buffer(0));
            }
        }
    }
}

fn pass(
    target: &Target,
    label: &str,
    span: u64,
    mut step: impl FnMut(&mut Blocking<'_>, u64) -> Result<()>,
) -> Result<()> {
    let bar = progress::bar(format!("{label} {}", Size(span)), span);
    let whole = span - span % STEP_BYTES;
    for (part, bytes) in [(0..whole, STEP_BYTES), (whole..span, span - whole)] {
        if !part.is_empty() {
            let mut client = Blocking::open(target, bytes)?;
            for offset in part.step_by(STEP_BYTES as usize) {
                step(&mut client, offset)?;
                bar.set_position(offset);
            }
        }
    }
    Ok(())
}

/// Reads all of it that a load can reach: data anywhere means that the volume is in use.
pub(super) fn refuse_foreign_data(target: &Target) -> Result<()> {
    let look = |client: &mut Blocking<'_>, offset| {
        let bytes = client.call(Operation::Read { offset })?;
        let Some(place) = content::find_foreign(bytes) else { return Ok(()) };
        bail!(
            "the volume holds data that is not a benchmark's, first at byte {}, so nothing was \
             written; --overwrite destroys that data, and --rw randread only reads",
            offset + place as u64
        )
    };
    let sectors = target.size_bytes - target.size_bytes % SECTOR_BYTES as u64;
    pass(target, "looking for data in", sectors, look)
}

pub(super) fn fill(
    target: &Target,
    span: u64,
    mut history: Option<&mut WriteHistory>,
) -> Result<()> {
    let write = |client: &mut Blocking<'_>, offset| {
        let bytes = client.queue.buffer(0);
        let is_last = offset + bytes.len() as u64 == span;
        match &mut history {
            Some(history) => history.write(offset, bytes),
            None => content::fill(bytes, || fastrand::u64(..)),
        }
        client.call(Operation::Write { offset, fua: false })?;
        if is_last && target.can_flush {
            client.call(Operation::Flush)?;
        }
        Ok(())
    };
    pass(target, "filling", span, write)
}

pub(super) fn read_back(target: &Target, span: u64, history: &WriteHistory) -> Result<()> {
    let check = |client: &mut Blocking<'_>, offset| {
        if !history.has_written(offset, client.queue.buffer(0).len()) {
            return Ok(());
        }
        history.check(offset, client.call(Operation::Read { offset })?)
    };
    pass(target, "verifying", span, check)
}
