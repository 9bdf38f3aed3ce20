//! Which replicas may take part: all of them at the start, and one that comes back later.

use std::fmt::Write;

use super::{LinkState, Phase, Relay};
use crate::wire::{Refusal, Report};
use crate::{Epoch, Rank, Seq};

impl Report {
    fn last_write(&self) -> Rank {
        self.record.last_write(self.standing.applied)
    }

    fn describe(&self) -> String {
        let last_write = self.last_write();
        if !self.standing.intact {
            format!("has {last_write} and unknown later ones, after a power loss or a disk error")
        } else if !self.standing.is_exact() {
            format!("has {last_write} and parts of later ones")
        } else if last_write == Rank::default() {
            "has never been written".into()
        } else {
            format!("ends at {last_write}")
        }
    }
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub fn handle_connect(&mut self, link: usize) {
        assert_eq!(self.links[link].state, LinkState::Down);
        match self.phase {
            Phase::Starting | Phase::Serving { .. } => {
                self.links[link].state = LinkState::PromiseDue
            }
            Phase::Refused(_) | Phase::Fenced => {
                self.links[link].exclude("this relay does not serve the volume".into());
            }
        }
        self.review();
    }

    pub fn handle_disconnect(&mut self, link: usize) {
        self.links[link].state = LinkState::Down;
        self.reroute_reads(link);
        self.review();
    }

    pub(super) fn handle_refusal(&mut self, link: usize, refusal: Refusal) {
        let outbid = refusal.promised.0.checked_add(1).map(Epoch).filter(|&next| next > self.epoch);
        match outbid {
            Some(epoch) if self.phase == Phase::Starting && !refusal.claimed => {
                self.epoch = epoch;
                for link in &mut self.links {
                    if matches!(link.state, LinkState::PromiseSent | LinkState::Reported(_)) {
                        link.state = LinkState::PromiseDue;
                    }
                }
            }
            _ => {
                let epoch = refusal.promised.0;
                self.links[link].exclude(format!("it has promised epoch {epoch} to another relay"));
                self.links[link].refuses = true;
            }
        }
        self.review();
    }

    pub(super) fn handle_report(&mut self, link: usize, report: Box<Report>) {
        self.links[link].refuses = false;
        if let Phase::Serving { base } = self.phase {
            match self.position_to_resume(link, &report, base) {
                Ok(position) => self.links[link].join(position, self.window.head()),
                Err(reason) => self.links[link].exclude(reason),
            }
            self.retire();
        } else {
            self.links[link].state = LinkState::Reported(report);
            self.start_if_all_reported();
        }
        self.review();
    }

    fn start_if_all_reported(&mut self) {
        let reports = self.links.iter().map(|link| match &link.state {
            LinkState::Reported(report) => Some(&**report),
            _ => None,
        });
        let Some(reports) = reports.collect::<Option<Vec<_>>>() else { return };
        if let Err(reason) = self.check_members(&reports).and_then(|()| check_equal(&reports)) {
            self.phase = Phase::Refused(reason);
            return;
        }
        self.phase = Phase::Serving { base: reports[0].last_write() };
        let ids: Vec<_> = reports.iter().map(|report| report.record.replica).collect();
        for (link, id) in self.links.iter_mut().zip(ids) {
            link.replica = Some(id);
            link.join(Seq(0), Seq(0));
        }
    }

    /// A majority means nothing unless the links lead to the volume's members, each exactly once.
    fn check_members(&self, reports: &[&Report]) -> Result<(), String> {
        for (link, Report { record, .. }) in reports.iter().copied().enumerate() {
            if (record.volume, record.size_bytes) != (self.config.volume, self.config.size_bytes) {
                return Err(format!("replica {link} holds another volume, {}", record.volume));
            }
            if record.members.len() != reports.len() {
                let (has, given) = (record.members.len(), reports.len());
                return Err(format!("the volume has {has} replicas, but {given} were given"));
            }
            if record.members != reports[0].record.members
                || !record.members.contains(&record.replica)
            {
                return Err(format!("replica {link} disagrees about who the members are"));
            }
            let same = |other: &&Report| other.record.replica == record.replica;
            if let Some(twin) = reports[..link].iter().position(same) {
                let id = record.replica;
                return Err(format!("replicas {twin} and {link} are the same member, {id}"));
            }
        }
        Ok(())
    }

    /// A replica can resume only where the window still holds everything that it missed.
    fn position_to_resume(&self, link: usize, report: &Report, base: Rank) -> Result<Seq, String> {
        let Report { record, standing } = report;
        if let Some(expected) = self.links[link].replica.filter(|&id| id != record.replica) {
            return Err(format!("it is member {}, where {expected} was", record.replica));
        }
        let position = if record.rank.epoch == self.epoch && standing.intact {
            Some(standing.applied)
        } else {
            (standing.is_exact() && report.last_write() == base).then_some(Seq(0))
        };
        position
            .filter(|position| (self.window.retired()..=self.window.head()).contains(position))
            .ok_or_else(|| {
                format!("it {}, and the relay cannot resend the rest", report.describe())
            })
    }
}

fn check_equal(reports: &[&Report]) -> Result<(), String> {
    let is_like_first = |report: &&Report| {
        report.standing.is_exact() && report.last_write() == reports[0].last_write()
    };
    if reports.len() == 1 || reports.iter().all(is_like_first) {
        return Ok(());
    }
    let all_exact = reports.iter().all(|report| report.standing.is_exact());
    let mut reason =
        String::from(if all_exact { "the replicas differ" } else { "the replicas may differ" });
    for (link, report) in reports.iter().enumerate() {
        let separator = if link == 0 { ':' } else { ';' };
        write!(reason, "{separator} replica {link} {}", report.describe()).expect("a String");
    }
    reason.push_str(
        ". No image was changed. To go on, copy the image with the latest write into a new volume",
    );
    Err(reason)
}
