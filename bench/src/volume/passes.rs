//! Unmeasured passes over the volume, before and after the runs.

use anyhow::{Result, bail};
use tercet_client::BlockingClient;
use tercet_control::config::Size;

use super::content;
use super::ledger::Ledger;
use super::target::Target;
use crate::progress;

const STEP_BYTES: u64 = 4 << 20;

fn pass(
    target: &Target,
    label: &str,
    span: u64,
    mut step: impl FnMut(&mut BlockingClient, u64, &mut [u8]) -> Result<()>,
) -> Result<BlockingClient> {
    let mut client = target.options.connect_blocking()?;
    let (bar, mut bytes) =
        (progress::bar(format!("{label} {}", Size(span)), span), vec![0; STEP_BYTES as usize]);
    for offset in (0..span).step_by(STEP_BYTES as usize) {
        target.check_alive()?;
        step(&mut client, offset, &mut bytes[..STEP_BYTES.min(span - offset) as usize])?;
        bar.set_position(offset);
    }
    Ok(client)
}

/// Reads all of it: data anywhere means that the volume is in use.
pub(super) fn refuse_foreign_data(target: &Target) -> Result<()> {
    let look = |client: &mut BlockingClient, offset, bytes: &mut [u8]| {
        client.read(offset, bytes)?;
        let Some(place) = content::find_foreign(bytes) else { return Ok(()) };
        bail!(
            "the volume holds data that is not a benchmark's, first at byte {}, so nothing was \
             written; --overwrite destroys that data, and --rw randread only reads",
            offset + place as u64
        )
    };
    pass(target, "looking for data in", target.size_bytes, look).map(drop)
}

pub(super) fn fill(target: &Target, span: u64, mut ledger: Option<&mut Ledger>) -> Result<()> {
    let write = |client: &mut BlockingClient, offset, bytes: &mut [u8]| {
        match &mut ledger {
            Some(ledger) => ledger.write(offset, bytes),
            None => content::fill(bytes, || fastrand::u64(..)),
        }
        Ok(client.write(offset, bytes)?)
    };
    Ok(pass(target, "filling", span, write)?.flush()?)
}

pub(super) fn read_back(target: &Target, span: u64, ledger: &Ledger) -> Result<()> {
    let check = |client: &mut BlockingClient, offset, bytes: &mut [u8]| {
        if !ledger.has_written(offset, bytes.len()) {
            return Ok(());
        }
        client.read(offset, bytes)?;
        ledger.check(offset, bytes)
    };
    pass(target, "verifying", span, check).map(drop)
}
