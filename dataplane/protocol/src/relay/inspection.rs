//! Inspects one chunk on the replicas, and mends its bad blocks from whoever has them.
//!
//! Every replica reads the chunk at one position of its stream, so no write can make copies differ.
//! A mend goes only to the replicas that need it, and has no number in the stream. So it needs no
//! majority, and never touches a good copy.

use std::time::Duration;

use zerocopy::{FromBytes, IntoBytes};

use super::query::Query;
use super::verdict::{Age, Copy, Rule, Verdict, judge};
use super::{LINKS_MAX, Link, Links, PerLink, Relay};
use crate::wire::{Envelope, Message};
use crate::{
    Adoption, Blocks, Body, ChunkReport, Geometry, Header, Instant, Level, Seq, Violation, ZEROS,
    checksum, each_block, sum_block,
};

/// How long writes may wait for a mend after one has spoiled it. That doubles if it was too short.
const HOLD_MIN: Duration = Duration::from_millis(25);
const HOLD_MAX: Duration = Duration::from_millis(400);
/// A disk that does not keep what it is given, or reads differently each time, is not tried for ever.
const FAILURES_MAX: u8 = 2;
/// How long an open question waits for a member that is connecting.
const MEMBER_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A read, a write or a repair has met a bad block. Demands are numbered in order.
    Demand(u64),
    Verification {
        mends: bool,
    },
    Reconciliation,
}

#[derive(Debug)]
enum Stage<P> {
    SurveyDue,
    Surveying,
    /// For one more link to follow, which may settle an open question.
    Waiting {
        until: Instant,
    },
    /// A mend with newer bytes changes what its patients keep for snapshots. A replica that is comparing
    /// that, or has, must be a patient too.
    AwaitingJoins,
    FetchDue {
        supplier: usize,
    },
    /// The buffer is held so that the bytes find one, as for a read.
    Fetching {
        _reservation: Option<P>,
    },
    /// `None` stands for zeros.
    Fetched(Option<P>),
    SettingSums,
}

#[derive(Debug)]
pub(super) struct Inspection<P> {
    pub chunk: u64,
    pub purpose: Purpose,
    stage: Stage<P>,
    query: Option<Query>,
    began_at: Instant,
    /// Replicas that are being repaired are asked too.
    is_wide: bool,
    /// Each with the chunk's stamp.
    reports: [Option<(u64, ChunkReport)>; LINKS_MAX],
    /// The links that were surveyed and are to be mended.
    pub patients: Links,
    pub verdict: Verdict,
    /// What each link had wrong, in any survey.
    pub found_bad: [Blocks; LINKS_MAX],
    /// Where the survey stood in the stream, and whether writes were waiting beyond that.
    surveyed_at: (Seq, bool),
    /// What writes have touched since.
    pub overwritten: Blocks,
    /// How many blocks the last mend was for, and how many mends have not helped.
    needed: u32,
    failures: u8,
    hold: Duration,
    holds_until: Instant,

    // What is yet to be sent, at this position.
    orders_at: Seq,
    mends: [Blocks; LINKS_MAX],
    payload: Option<P>,
    sums_due: [Option<Blocks>; LINKS_MAX],
    adoption: Adoption,
}

impl<P: AsRef<[u8]>> Inspection<P> {
    pub(super) fn new(chunk: u64, purpose: Purpose, now: Instant) -> Self {
        Self {
            chunk,
            purpose,
            stage: Stage::SurveyDue,
            query: None,
            began_at: now,
            is_wide: purpose == Purpose::Reconciliation,
            reports: [None; _],
            patients: Links::default(),
            verdict: Verdict::default(),
            found_bad: [0; _],
            surveyed_at: (Seq(0), false),
            overwritten: 0,
            needed: u32::MAX,
            failures: 0,
            hold: Duration::ZERO,
            holds_until: Instant(0),
            orders_at: Seq(0),
            mends: [0; _],
            payload: None,
            sums_due: [None; _],
            adoption: Adoption::Plain,
        }
    }

    pub(super) fn is_holding_writes(&self, now: Instant) -> bool {
        self.holds_until > now
    }

    pub(super) fn deadlines(&self) -> [Instant; 2] {
        [
            self.holds_until,
            if let Stage::Waiting { until } = self.stage { until } else { Instant(0) },
        ]
    }

    pub(super) fn awaits(&self, link: usize) -> bool {
        self.query.is_some_and(|query| query.awaits(link))
    }

    pub(super) fn has_asked(&self, id: u32) -> bool {
        self.query.is_some_and(|query| query.step.id == id)
    }

    fn surveyed(&self) -> Links {
        (0..LINKS_MAX).filter(|&link| self.reports[link].is_some()).collect()
    }

    /// What the link lacks and another can supply.
    fn needs(&self, link: usize) -> Blocks {
        self.verdict.available() & !self.verdict.held[link]
    }

    fn all_needs(&self) -> Blocks {
        self.patients.iter().fold(0, |all, link| all | self.needs(link))
    }

    /// What a link has said counts only within one stream.
    pub(super) fn forget(&mut self, link: usize) {
        (self.mends[link], self.sums_due[link]) = (0, None);
        let is_involved = self.reports[link].is_some() || self.awaits(link);
        // Sums that some have been given must reach the rest, or two verdicts could share a stamp.
        if is_involved && !matches!(self.stage, Stage::SettingSums) {
            (self.stage, self.query, self.holds_until) = (Stage::SurveyDue, None, Instant(0));
            (self.mends, self.payload) = ([0; _], None);
        }
        self.patients.remove(link);
        self.found_bad[link] = 0;
    }

    /// Sends what is due at the link's place in the stream. False if there was no room.
    pub(super) fn send(
        &mut self,
        link: usize,
        sent: Seq,
        envelope: Envelope,
        send: &mut impl FnMut(&Header, Body<'_, P>) -> bool,
    ) -> bool {
        let (chunk, is_due) = (self.chunk, self.orders_at <= sent);
        if is_due && self.mends[link] != 0 {
            let body = self.payload.as_ref().map_or(Body::Empty, Body::Shared);
            let blocks = self.mends[link];
            let message = Message::Mend { chunk, blocks, newer: blocks & self.verdict.newer };
            if !send(&message.header(envelope, checksum(body.bytes())), body) {
                return false;
            }
            self.mends[link] = 0;
        }
        if let Some(blocks) = self.sums_due[link].filter(|_| is_due) {
            let sums = self.verdict.sums.as_bytes();
            let message = Message::SetSums { chunk, blocks, adoption: self.adoption };
            if !send(&message.header(envelope, checksum(sums)), Body::Bytes(sums)) {
                return false;
            }
            self.sums_due[link] = None;
        }
        self.query.as_mut().is_none_or(|query| query.send(link, sent, envelope, send))
    }

    pub(super) fn handle_answer(
        &mut self,
        link: usize,
        geometry: Geometry,
        stamp: u64,
        answer: Option<P>,
    ) -> Result<(), Violation> {
        let bytes = answer.as_ref().map_or(&[][..], P::as_ref);
        self.query.as_mut().expect("the caller found it").handle_answer(link, geometry, bytes)?;
        match self.stage {
            Stage::Fetching { .. } => self.stage = Stage::Fetched(answer),
            _ => {
                self.reports[link] =
                    ChunkReport::read_from_bytes(bytes).ok().map(|report| (stamp, report))
            }
        }
        Ok(())
    }
}

/// What came of a turn of an inspection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Waits,
    Advanced,
    Ended,
}

impl<P: AsRef<[u8]>> Relay<P> {
    pub(super) fn advance_inspection(
        &mut self,
        inspection: &mut Inspection<P>,
        reserve: &mut impl FnMut(usize) -> Option<P>,
    ) -> Turn {
        match &mut inspection.stage {
            Stage::SurveyDue => return self.survey(inspection),
            Stage::Surveying if inspection.query.is_some_and(|query| query.is_answered()) => {
                (inspection.query, inspection.payload) = (None, None);
                self.weigh_reports(inspection);
            }
            &mut Stage::Waiting { until } => {
                let has_news =
                    !self.links_where(Link::is_following).without(inspection.surveyed()).is_empty();
                if !has_news && self.now < until && self.member_timeout(inspection).is_some() {
                    return Turn::Waits;
                }
                inspection.stage = Stage::SurveyDue;
            }
            Stage::AwaitingJoins if self.is_repair_ending() => return Turn::Waits,
            Stage::AwaitingJoins => inspection.stage = Stage::SurveyDue,
            &mut Stage::FetchDue { supplier } => {
                // Clients that wait for this very mend may hold every buffer but the pool's headroom.
                let reservation = reserve(self.config.geometry.chunk_bytes() as usize);
                if reservation.is_none() && self.is_fetching {
                    return Turn::Waits;
                }
                self.is_fetching = true;
                let query =
                    self.new_query(Level::Raw, inspection.chunk, Links::from_iter([supplier]));
                (inspection.stage, inspection.query) =
                    (Stage::Fetching { _reservation: reservation }, Some(query));
            }
            Stage::Fetched(payload) => {
                inspection.payload = payload.take();
                self.mend(inspection);
            }
            Stage::SettingSums if inspection.sums_due == [None; LINKS_MAX] => return Turn::Ended,
            Stage::Surveying | Stage::Fetching { .. } | Stage::SettingSums => return Turn::Waits,
        }
        Turn::Advanced
    }

    pub(super) fn note_fetches(&mut self) {
        let holds_a_buffer = |inspection: &Inspection<P>| {
            matches!(inspection.stage, Stage::Fetching { .. } | Stage::Fetched(_))
                || inspection.payload.is_some()
        };
        self.is_fetching = self.inspections.iter().any(holds_a_buffer);
    }

    fn survey(&mut self, inspection: &mut Inspection<P>) -> Turn {
        inspection.patients = match inspection.purpose {
            Purpose::Reconciliation => self.links_where(Link::is_whole),
            _ => self.links_where(Link::is_current),
        };
        if inspection.patients.is_empty() {
            return Turn::Waits;
        }
        let links = if inspection.is_wide {
            self.links_where(Link::is_following)
        } else {
            inspection.patients
        };
        let query = self.new_query(Level::Sums, inspection.chunk, links);
        inspection.surveyed_at = (query.position, query.position < self.window.head());
        (inspection.stage, inspection.query) = (Stage::Surveying, Some(query));
        (inspection.reports, inspection.overwritten) = ([None; _], 0);
        Turn::Advanced
    }

    fn verdict_on(&self, inspection: &Inspection<P>) -> Verdict {
        let first = inspection.patients.iter().next().expect("a survey has one");
        let newest_stamp = inspection.reports[first].map(|(stamp, _)| stamp);
        let is_after_crash = inspection.purpose == Purpose::Reconciliation;
        let others = inspection.surveyed().without(inspection.patients);
        let copies: PerLink<Copy<'_>> = (inspection.patients.iter().chain(others.iter()))
            .filter_map(|link| {
                let (stamp, report) = inspection.reports[link].as_ref()?;
                let age = match () {
                    () if inspection.patients.contains(link) => Age::Newest,
                    () if is_after_crash => self.age_of(link),
                    () if Some(*stamp) == newest_stamp => Age::Newest,
                    () => self.links[link].age,
                };
                let witness = self.witness(link).unwrap_or_default();
                let (is_exact, is_changed) = (witness.is_exact, witness.is_changed);
                Some(Copy { link, age, is_zeros: *stamp == 0, is_exact, is_changed, report })
            })
            .collect();
        let rule = if is_after_crash {
            Rule::AfterCrash { majority: self.majority() }
        } else {
            Rule::Exact
        };
        let mut verdict = judge(&copies, self.config.geometry.blocks_of(inspection.chunk), rule);
        for link in others.iter().filter(|&link| !self.links[link].may_be_ahead) {
            verdict.newer &= !verdict.held[link];
        }
        verdict
    }

    /// Until when an open question waits for a member that has not been asked.
    fn member_timeout(&self, inspection: &Inspection<P>) -> Option<Instant> {
        let until = if self
            .count(|link| link.is_member && link.is_connected() && !link.is_following())
            > 0
        {
            inspection.began_at.max(self.led_at)
        } else if self.count(|link| link.is_member && link.is_following()) < self.members.len() {
            // An epoch begins with the first majority, and the rest may be moments behind.
            self.led_at
        } else {
            return None;
        };
        Some(until + MEMBER_TIMEOUT).filter(|&until| until > self.now)
    }

    fn weigh_reports(&mut self, inspection: &mut Inspection<P>) {
        let verdict = self.verdict_on(inspection);
        let all = self.config.geometry.blocks_of(inspection.chunk);
        inspection.verdict = verdict;
        if (all & !verdict.available()) | verdict.unconfirmed != 0 {
            inspection.is_wide = true;
            if !self.links_where(Link::is_following).without(inspection.surveyed()).is_empty() {
                return inspection.stage = Stage::SurveyDue;
            } else if let Some(until) = self.member_timeout(inspection) {
                return inspection.stage = Stage::Waiting { until };
            }
        }
        for link in inspection.patients.iter() {
            inspection.found_bad[link] |= all & !verdict.held[link];
        }
        let needed: u32 =
            inspection.patients.iter().map(|link| inspection.needs(link).count_ones()).sum();
        inspection.failures +=
            u8::from(needed >= std::mem::replace(&mut inspection.needed, needed));
        let may_mend = inspection.purpose != Purpose::Verification { mends: false }
            && inspection.failures < FAILURES_MAX;
        if needed > 0 && may_mend {
            let (needs, links) = (inspection.all_needs(), inspection.surveyed().iter());
            let supplier = links.max_by_key(|&link| (verdict.supplied[link] & needs).count_ones());
            inspection.stage = Stage::FetchDue { supplier: supplier.expect("somebody has them") };
        } else {
            self.set_sums(inspection);
        }
    }

    /// Whether a write has outdated the verdict on any of these blocks. If so, the inspection starts
    /// again, and holds writes back so that it ends.
    fn starts_again(&self, inspection: &mut Inspection<P>, blocks: Blocks) -> bool {
        let (position, had_writes_waiting) = inspection.surveyed_at;
        let touched = if had_writes_waiting { Blocks::MAX } else { inspection.overwritten };
        let is_outdated = self.stream_end() != position && touched & blocks != 0;
        if is_outdated {
            inspection.hold = (inspection.hold * 2).clamp(HOLD_MIN, HOLD_MAX);
            (inspection.stage, inspection.holds_until) =
                (Stage::SurveyDue, self.now + inspection.hold);
            (inspection.payload, inspection.query, inspection.needed) = (None, None, u32::MAX);
        }
        is_outdated
    }

    /// Sends the fetched blocks to those that need them, and surveys again behind that.
    fn mend(&mut self, inspection: &mut Inspection<P>) {
        let (geometry, needs) = (self.config.geometry, inspection.all_needs());
        if self.starts_again(inspection, needs) {
            return;
        }
        // The bytes come from a second read, which may have gone wrong.
        let whole = geometry.bytes_of(inspection.chunk);
        let bytes = inspection
            .payload
            .as_ref()
            .map_or(&ZEROS[..(whole.end - whole.start) as usize], P::as_ref);
        let is_right = |&index: &usize| {
            let block = bytes.chunks(geometry.block_bytes() as usize).nth(index);
            block.is_some_and(|block| {
                sum_block(geometry, block) == inspection.verdict.sums[index].get()
            })
        };
        let right = each_block(needs).filter(is_right).fold(0, |all, index| all | 1 << index);
        let latecomers = self.links_where(Link::is_current).without(inspection.patients);
        if right & inspection.verdict.newer != 0
            && (self.is_repair_ending() || !latecomers.is_empty())
        {
            (inspection.stage, inspection.holds_until) = (Stage::AwaitingJoins, Instant(0));
            (inspection.payload, inspection.query, inspection.needed) = (None, None, u32::MAX);
            return;
        }
        for link in inspection.patients.iter() {
            inspection.mends[link] = inspection.needs(link) & right;
        }
        (inspection.orders_at, inspection.holds_until) = (self.stream_end(), Instant(0));
        self.survey(inspection);
    }

    /// Gives the verdict's checksums to those that lack them.
    fn set_sums(&mut self, inspection: &mut Inspection<P>) {
        let (decided, mut due) = (inspection.verdict.decided, [None; LINKS_MAX]);
        let report_of = |link: usize| inspection.reports[link].as_ref().map(|(_, report)| report);
        if inspection.purpose == Purpose::Reconciliation {
            let source = inspection.patients.iter().next().expect("a survey has one");
            let (all, own) = (
                self.config.geometry.blocks_of(inspection.chunk),
                report_of(source).expect("it has answered"),
            );
            // An equal copy takes the same stamp, so that its repair need not read it again.
            let is_equal = |other: &ChunkReport| {
                other.hash == own.hash && other.unreadable | own.unreadable == 0
            };
            let is_disputed = inspection.verdict.disputed != 0;
            for link in inspection.surveyed().iter() {
                // Each side of a dispute keeps its bytes, until another member returns.
                let is_party = is_disputed
                    && self.age_of(link) == Age::Newest
                    && self.witness(link).is_some_and(|witness| witness.is_exact);
                due[link] = (link == source || is_party || report_of(link).is_some_and(is_equal))
                    .then_some(decided);
            }
            inspection.adoption = match () {
                () if is_disputed => Adoption::Disputed,
                () if own.zeros.get() & inspection.verdict.held[source] == all => Adoption::Zeros,
                () => Adoption::Plain,
            };
        } else {
            for link in inspection.patients.iter() {
                let lacking = report_of(link).map_or(0, |report| decided & !report.known.get());
                due[link] = (lacking != 0).then_some(lacking);
            }
        }
        if !self.starts_again(inspection, due.iter().flatten().fold(0, |all, blocks| all | blocks))
        {
            (inspection.stage, inspection.sums_due) = (Stage::SettingSums, due);
            (inspection.orders_at, inspection.holds_until) = (self.stream_end(), Instant(0));
        }
    }
}
