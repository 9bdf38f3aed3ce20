//! Judges every read by promises 1 to 3, from what clients saw and nothing else.
//!
//! Each sector is a register. A version's zone runs from the first moment at which it is known to
//! have taken effect to the last at which it is known to have been current. The history has an
//! order if no two zones each begin before the other ends (Gibbons and Korach, 1997).

use std::ops::Range;

use tercet_protocol::{Epoch, RunId};

use crate::context::Value;

type Tick = u64;
const NEVER: Tick = Tick::MAX;

/// Who asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Client {
    pub run: RunId,
    /// Rises when the client is told of a loss, or is closed.
    pub connection: u64,
    /// The last that its relay has served.
    pub epoch: Epoch,
}

/// What the oracle keeps about a request that is not answered yet.
#[derive(Clone, Debug)]
pub(crate) struct Invocation {
    at: Tick,
    sectors: Range<usize>,
}

#[derive(Clone, Debug)]
struct Version {
    value: Value,
    writer: Client,
    invoked: Tick,
    acknowledged: Tick,
    failed: Tick,
    /// If it takes effect at all, it does so before this.
    due: Tick,
    /// It is known to have taken effect: by its answer, or by a read.
    is_certain: bool,
    /// The start of its zone, if it is certain.
    took_effect: Tick,
    last_current: Tick,
    /// It was not durable when a majority lost power.
    may_be_lost: bool,
    /// When a later version became durable.
    buried: Tick,
}

pub(crate) struct Oracle {
    sectors: Vec<Vec<Version>>,
    now: Tick,
    last_loss: (Tick, Epoch),
}

impl Invocation {
    pub(crate) fn of_sector(&self, sector: usize) -> Self {
        Self { at: self.at, sectors: sector..sector + 1 }
    }
}

impl Version {
    fn new(value: Value, writer: Client, invoked: Tick) -> Self {
        Self {
            value,
            writer,
            invoked,
            acknowledged: NEVER,
            failed: NEVER,
            due: NEVER,
            is_certain: false,
            took_effect: NEVER,
            last_current: invoked,
            may_be_lost: false,
            buried: NEVER,
        }
    }
}

/// Buries what ended before `durable` began.
fn bury_before(versions: &mut [Version], durable: Tick, now: Tick) {
    for version in versions.iter_mut().filter(|version| version.due < durable) {
        version.buried = version.buried.min(now);
    }
}

impl Oracle {
    pub(crate) fn new(sectors: usize) -> Self {
        let first = Version::new(0, Client::default(), 0);
        let first = Version { due: 1, is_certain: true, took_effect: 1, ..first };
        Self { sectors: vec![vec![first]; sectors], now: 1, last_loss: (0, Epoch(0)) }
    }

    pub(crate) fn tick(&mut self) -> Tick {
        self.now += 1;
        self.now
    }

    /// A read or a flush.
    pub(crate) fn invoke(&mut self, sectors: Range<usize>) -> Invocation {
        Invocation { at: self.tick(), sectors }
    }

    pub(crate) fn invoke_write(
        &mut self,
        client: Client,
        sectors: Range<usize>,
        value: Value,
    ) -> Invocation {
        let write = self.invoke(sectors.clone());
        for versions in &mut self.sectors[sectors] {
            versions.push(Version::new(value, client, write.at));
        }
        write
    }

    fn update(&mut self, write: &Invocation, change: impl Fn(&mut Version)) {
        let versions = self.sectors[write.sectors.clone()].iter_mut().flatten();
        versions.filter(|version| version.invoked == write.at).for_each(change);
    }

    pub(crate) fn acknowledge(&mut self, write: &Invocation, epoch: Epoch, is_durable: bool) {
        // The answer of a deposed relay may come after the loss that took the write.
        let (now, is_late) = (self.tick(), epoch < self.last_loss.1);
        self.update(write, |version| {
            (version.acknowledged, version.due) = (now, version.due.min(now));
            (version.writer.epoch, version.may_be_lost) = (epoch, is_late);
            version.took_effect = version.took_effect.min(now);
            version.is_certain |= !is_late;
        });
        if is_durable {
            for versions in &mut self.sectors[write.sectors.clone()] {
                bury_before(versions, write.at, now);
            }
        }
    }

    pub(crate) fn fail(&mut self, write: &Invocation) {
        let now = self.tick();
        self.update(write, |version| version.failed = now);
    }

    /// The write never entered the stream.
    pub(crate) fn refuse(&mut self, write: &Invocation) {
        for versions in &mut self.sectors[write.sectors.clone()] {
            versions.retain(|version| version.invoked != write.at);
        }
    }

    /// A flush vouches for what was answered before it, and for lost writes of its own connection
    /// too: that it succeeded says that there are none.
    pub(crate) fn flush(&mut self, flush: &Invocation, client: Client) {
        let now = self.tick();
        let is_covered = |version: &&Version| {
            let writer = version.writer;
            let is_own = (writer.run, writer.connection) == (client.run, client.connection);
            version.acknowledged < flush.at
                && (is_own || (!version.may_be_lost && writer.epoch <= client.epoch))
        };
        for versions in &mut self.sectors {
            let newest = versions.iter().filter(is_covered).map(|version| version.invoked).max();
            bury_before(versions, newest.unwrap_or(0), now);
        }
    }

    /// A relay serves a new epoch, whose source it chose at `recovered`. Writes that are not its own
    /// to send again have now either taken effect or never will.
    pub(crate) fn serve(&mut self, server: Client, recovered: Tick, may_have_lost: bool) {
        let now = self.tick();
        for version in self.sectors.iter_mut().flatten() {
            let is_reissued = version.writer.run == server.run && version.failed > recovered;
            if !is_reissued {
                version.due = version.due.min(now);
            }
            if may_have_lost {
                (version.is_certain, version.may_be_lost) = (false, true);
                version.last_current = version.invoked;
                version.took_effect = if version.due == NEVER { NEVER } else { now };
            } else if !is_reissued {
                version.took_effect = version.took_effect.min(now);
            }
        }
        if may_have_lost {
            self.last_loss = (now, server.epoch);
        }
    }

    pub(crate) fn read(&mut self, read: &Invocation, epoch: Epoch, values: &[Value]) {
        let (now, is_late) = (self.tick(), epoch < self.last_loss.1);
        assert_eq!(values.len(), read.sectors.len());
        for (sector, &value) in read.sectors.clone().zip(values) {
            let versions = &mut self.sectors[sector];
            let is_overwritten = |version: &Version| {
                versions.iter().any(|other| {
                    other.is_certain
                        && other.invoked != version.invoked
                        && version.took_effect < other.last_current
                        && other.took_effect < read.at.max(version.last_current)
                })
            };
            let explains = |version: &Version| {
                version.value == value
                    && read.at < version.buried
                    && (is_late || !is_overwritten(version))
            };
            // Only zeros can have several explanations.
            let found: Vec<_> =
                (0..versions.len()).filter(|&index| explains(&versions[index])).collect();
            assert!(
                !found.is_empty(),
                "a read from tick {} to {now} found the old value {value} in sector {sector}, of\n{}",
                read.at,
                versions
                    .iter()
                    .map(|version| format!("{version:?}\n"))
                    .collect::<String>()
                    .replace(&NEVER.to_string(), "never")
            );
            if let (&[index], false) = (&found[..], is_late) {
                let version = &mut versions[index];
                version.is_certain = true;
                version.took_effect = version.took_effect.min(now);
                version.last_current = version.last_current.max(read.at);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(oracle: &mut Oracle, value: Value, is_durable: bool) {
        let write = oracle.invoke_write(Client::default(), 0..1, value);
        oracle.acknowledge(&write, Epoch(0), is_durable);
    }

    fn read(oracle: &mut Oracle, value: Value) {
        let read = oracle.invoke(0..1);
        oracle.read(&read, Epoch(0), &[value]);
    }

    #[test]
    #[should_panic(expected = "old value 1")]
    fn an_unanswered_write_that_was_read_cannot_be_taken_back() {
        let mut oracle = Oracle::new(1);
        write(&mut oracle, 1, false);
        oracle.invoke_write(Client::default(), 0..1, 2);
        [1, 2, 1].into_iter().for_each(|value| read(&mut oracle, value));
    }

    #[test]
    #[should_panic(expected = "old value 1")]
    fn a_power_loss_takes_only_what_was_not_durable() {
        let mut oracle = Oracle::new(1);
        [(1, false), (2, true), (3, false)]
            .into_iter()
            .for_each(|(value, fua)| write(&mut oracle, value, fua));
        for value in [2, 1] {
            oracle.serve(Client::default(), 0, true);
            read(&mut oracle, value);
        }
    }
}
