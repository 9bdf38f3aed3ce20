//! What `top` shows, and where.

use anyhow::Result;
use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Table, TableState, Wrap};
use tercet_control::status::{Query, Status, VolumeStatus};

use super::rates::{Rates, Sample};
use super::tables::{self, colour};
use crate::status::health::{Health, headline, outlook, worst_first};
use crate::status::words::{printable, slow_request};
use crate::status::{cluster, concerns, snapshots};

#[derive(Clone, Copy, PartialEq)]
enum List {
    Volumes,
    Images,
    Hosts,
    Relays,
    Cores,
}

const LISTS: [List; 5] = [List::Volumes, List::Images, List::Hosts, List::Relays, List::Cores];

pub(super) struct Screen {
    /// The process's directory, or the address of its API.
    source: String,
    pub query: Query,
    /// Keys go to the filter.
    pub is_typing: bool,
    /// Or why there is none.
    sample: Result<Sample, String>,
    rates: Rates,
    focus: List,
    /// Indexed by `List`.
    places: [TableState; LISTS.len()],
    /// Until the user chooses a volume, the worst is shown.
    chosen: Option<String>,
    /// In place of its replicas' states and disks.
    pub shows_latency: bool,
}

fn length(status: &Status, list: List) -> usize {
    match list {
        List::Volumes => status.volumes.len(),
        List::Images => status.images.len(),
        List::Hosts => status.hosts.len(),
        List::Relays => cluster::relays(status).len(),
        List::Cores => status.cores.len(),
    }
}

/// Takes that many rows off the top, if there are as many, and a blank one after them.
fn take(area: &mut Rect, rows: usize) -> Rect {
    let taken = Rect { height: rows.min(area.height.into()) as u16, ..*area };
    let used = area.height.min(taken.height + u16::from(rows > 0));
    *area = Rect { y: area.y + used, height: area.height - used, ..*area };
    taken
}

impl Screen {
    pub(super) fn new(source: &str, query: Query) -> Self {
        let source = printable(source);
        Self {
            sample: Err(format!("asking the process at {source}")),
            source,
            query,
            is_typing: false,
            rates: Rates::default(),
            focus: List::Volumes,
            places: Default::default(),
            chosen: None,
            shows_latency: false,
        }
    }

    pub(super) fn update(&mut self, sample: Result<Sample>) {
        let sample = sample.map_err(|error| printable(&format!("down: {error:#}")));
        self.rates = match (std::mem::replace(&mut self.sample, sample), &self.sample) {
            (Ok(before), Ok(now)) => Rates::between(before, now),
            _ => Rates::default(),
        };
        let is_empty = self.sample.as_ref().is_ok_and(|it| length(&it.status, self.focus) == 0);
        if is_empty && !self.is_filtered() {
            self.switch_list();
        }
    }

    fn is_filtered(&self) -> bool {
        self.query != Query { limit: self.query.limit, ..Query::default() }
    }

    fn footer(&self, status: &Status) -> String {
        let filter = printable(self.query.filter.as_deref().unwrap_or_default());
        if self.is_typing {
            return format!("names with: {filter}_  enter keeps it  esc clears it");
        }
        let total = length(status, self.focus);
        let row = total.min(self.places[self.focus as usize].selected().unwrap_or(0) + 1);
        let is_cut = self.focus == List::Volumes && self.query.limit == total.try_into().ok();
        let (cut, unhealthy) = (
            if is_cut { " worst" } else { "" },
            if self.query.unhealthy { "all" } else { "unhealthy" },
        );
        let filter = if filter.is_empty() { " filter" } else { &filter };
        format!(
            "q quit  ↑↓ row {row} of {total}{cut}  tab list  l latency  u {unhealthy}  /{filter}  {}",
            self.source
        )
    }

    pub(super) fn switch_list(&mut self) {
        let Ok(Sample { status, .. }) = &self.sample else { return };
        let mut next = LISTS.into_iter().cycle().skip(self.focus as usize + 1).take(LISTS.len());
        let is_shown = |&list: &List| {
            length(status, list) > 0 || (list == List::Volumes && self.is_filtered())
        };
        self.focus = next.find(is_shown).unwrap_or(self.focus);
    }

    pub(super) fn step(&mut self, rows: isize) {
        let Ok(Sample { status, .. }) = &self.sample else { return };
        let place = &mut self.places[self.focus as usize];
        let last = length(status, self.focus).saturating_sub(1);
        let row = place.selected().unwrap_or(0).saturating_add_signed(rows).min(last);
        place.select(Some(row));
        if self.focus == List::Volumes {
            self.chosen = worst_first(status).get(row).map(|volume| volume.name.clone());
        }
    }

    pub(super) fn draw(&mut self, frame: &mut Frame) {
        let mut area = frame.area();
        let status = match &self.sample {
            Ok(sample) => &sample.status,
            Err(why) => {
                let text = format!("{why}\n\nIt asks again every second; q quits.");
                let text = Paragraph::new(text).style(colour(Health::Down));
                return frame.render_widget(text.wrap(Wrap { trim: false }), area);
            }
        };
        let volumes = worst_first(status);
        let row = volumes.iter().position(|volume| Some(&volume.name) == self.chosen.as_ref());
        self.places[List::Volumes as usize].select(Some(row.unwrap_or(0)));
        let volume = volumes.get(row.unwrap_or(0));

        if area.height > 2 {
            area.height -= 1;
            frame.render_widget(
                Line::from(self.footer(status)).dim(),
                Rect { y: area.bottom(), height: 1, ..area },
            );
        }
        let verdict = Line::styled(headline(status), colour(Health::of(status)).bold());
        let totals = cluster::totals(&status.hosts).into_iter().map(Line::from);
        let heading: Vec<_> = [verdict].into_iter().chain(totals).collect();
        let heading_area = take(&mut area, heading.len());
        frame.render_widget(Paragraph::new(heading), heading_area);

        // The cores are always shown. The other lists take turns, and the volumes are the default.
        let list = match self.focus {
            List::Cores if volumes.is_empty() && !status.images.is_empty() => List::Images,
            List::Cores => List::Volumes,
            focus => focus,
        };
        let hosts = cluster::worst_hosts_first(&status.hosts);
        let host = hosts.get(self.places[List::Hosts as usize].selected().unwrap_or(0));
        let volume = volume.filter(|_| list == List::Volumes);
        let notes = match (volume, host.filter(|_| list == List::Hosts)) {
            (Some(volume), _) if self.shows_latency => slowest(volume),
            (Some(volume), _) => notes(volume),
            (None, Some(host)) => {
                let texts = [&host.address].into_iter().chain(&host.reason);
                texts.map(|text| Line::from(printable(&format!("{}: {text}", host.name)))).collect()
            }
            (None, None) => Vec::new(),
        };
        let (width, height) = (area.width, usize::from(area.height));
        let core_rows = status.cores.len().min((height / 5).max(1)) + 1;
        let replica_rows = volume
            .map(|volume| volume.replicas.len())
            .filter(|&count| count > 0)
            .map_or(0, |count| count + if self.shows_latency { 4 } else { 1 });
        let wrapped = |note: &Line| note.width().div_ceil(width.max(1).into());
        let note_rows = notes.iter().map(wrapped).sum::<usize>().min(height / 4);
        let table = match list {
            List::Images => tables::images(&status.images, &self.rates, width),
            List::Hosts => tables::hosts(&hosts, width),
            List::Relays => tables::relays(&cluster::relays(status), width),
            List::Volumes | List::Cores => {
                tables::volumes(&volumes, status.etcd.is_some(), &self.rates, width)
            }
        };
        let others = [core_rows, replica_rows, note_rows].into_iter().filter(|&rows| rows > 0);
        let room = height.saturating_sub(others.map(|rows| rows + 1).sum());
        // The disks give way where the list would have no row left.
        let disk_rows =
            if room > replica_rows + 2 && !self.shows_latency { replica_rows } else { 0 };
        let room = room - disk_rows - usize::from(disk_rows > 0);
        let list_rows = (length(status, list) + 1).min(room.max(2));

        let mut show = |frame: &mut Frame, list: List, table: Table, area| {
            let place = &mut self.places[list as usize];
            place.select(place.selected().or(Some(0)));
            let mark = if list == self.focus { Style::new().reversed() } else { Style::new() };
            frame.render_stateful_widget(table.row_highlight_style(mark), area, place);
        };
        show(frame, list, table, take(&mut area, list_rows));
        if let Some(volume) = volume {
            let table = if self.shows_latency { tables::latencies } else { tables::replicas };
            frame.render_widget(table(volume, &self.rates, width), take(&mut area, replica_rows));
            frame.render_widget(tables::disks(volume, width), take(&mut area, disk_rows));
        }
        let notes = Paragraph::new(notes).wrap(Wrap { trim: false });
        frame.render_widget(notes, take(&mut area, note_rows));
        show(frame, List::Cores, tables::cores(status, &self.rates, width), area);
    }
}

fn slowest(volume: &VolumeStatus) -> Vec<Line<'static>> {
    volume.slowest.iter().map(|request| Line::from(slow_request(request))).collect()
}

/// The volume's outlook, why each of its replicas is out, and what else is wrong.
fn notes(volume: &VolumeStatus) -> Vec<Line<'static>> {
    let own = (format!("{}: {}", volume.name, outlook(volume)), Health::of_volume(volume));
    let reasons = volume.replicas.iter().filter_map(|replica| {
        let reason = replica.reason.as_ref()?;
        Some((format!("{}: {reason}", replica.address), Health::of_replica(replica)))
    });
    let concerns = concerns::of_volume(volume).into_iter().map(|text| (text, Health::Degraded));
    let snapshots =
        snapshots::summary(volume).map(|text| (format!("snapshots: {text}"), Health::Healthy));
    let notes = [own].into_iter().chain(reasons).chain(concerns).chain(snapshots);
    notes.map(|(text, health)| Line::styled(printable(&text), colour(health))).collect()
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use tercet_control::status::{HostState, Latency, ReplicaState, SpaceStatus, VolumeState};

    use super::*;
    use crate::status::examples::{healthy, host};

    fn showing(status: Status, taken: Instant) -> Screen {
        let mut screen = Screen::new("dir", Query::default());
        screen.update(Ok(Sample { status, taken }));
        screen
    }

    /// With one space between words.
    fn picture(screen: &mut Screen, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| screen.draw(frame)).unwrap();
        let lines = terminal.backend().buffer().content.chunks(width.max(1).into());
        let text: String =
            lines.flat_map(|line| line.iter().map(|cell| cell.symbol()).chain(["\n"])).collect();
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[track_caller]
    fn assert_shows(screen: &mut Screen, parts: &[&str]) {
        let picture = picture(screen, 80, 24);
        parts.iter().for_each(|part| assert!(picture.contains(part), "{part:?} in {picture}"));
    }

    #[test]
    fn the_worst_of_many_volumes_comes_first_and_all_can_be_reached() {
        let mut status = healthy(300, 40);
        let sick = &mut status.volumes[200];
        sick.state = VolumeState::NoQuorum;
        sick.replicas[1].state = ReplicaState::Down;
        sick.replicas[1].address = "界".repeat(50) + "-end";
        sick.replicas[1].reason = Some("it is gone".into());
        let mut screen = showing(status, Instant::now());
        assert_shows(&mut screen, &["299 of 300", "v200 no-quorum", "-end down", "0 on CPU 2"]);
        for (width, height) in [(0, 0), (1, 1), (1, 30), (200, 1), (13, 3), (40, 10), (250, 70)] {
            let picture = picture(&mut screen, width, height);
            assert_eq!(picture.contains("down:"), width > 1, "{picture}");
        }
        screen.step(isize::MAX);
        assert_shows(&mut screen, &["v299 serving", "v299: serving", "row 300 of 300"]);
        screen.switch_list();
        screen.step(isize::MAX);
        assert_shows(&mut screen, &["39 on CPU 41"]);
        screen.update(Ok(Sample { status: healthy(1, 1), taken: Instant::now() }));
        assert_shows(&mut screen, &["v0: serving", "0 on CPU 2"]);
    }

    #[test]
    fn the_hosts_and_their_capacity_have_a_list_of_their_own() {
        let mut status = healthy(1, 1);
        status.hosts = vec![host("h0", HostState::Up, 2), host("h1", HostState::Lost, 1)];
        status.hosts[1].reason = Some("no other host has room".into());
        let mut screen = showing(status, Instant::now());
        assert_shows(&mut screen, &["; 1 host lost", "capacity: 3.0 GiB free", "v0 serving"]);
        screen.switch_list();
        assert_shows(&mut screen, &["h0 z up 2 0 3.0 GiB 6.0 GiB 1.5", "h1: no other host has"]);
    }

    #[test]
    fn a_replica_shows_its_space_and_its_bad_blocks() {
        let mut status = healthy(1, 1);
        let replica = &mut status.volumes[0].replicas[1];
        (replica.bad_blocks, replica.mended_blocks, replica.damaged_blocks) = (5, 3, 2);
        replica.space = Some(SpaceStatus {
            used_bytes: 1 << 20,
            promised_bytes: 1 << 30,
            free_bytes: 2 << 30,
            capacity_bytes: 4 << 30,
        });
        let parts = ["replica-1:7400 1.0 MiB 1.0 GiB 2.0 GiB 5 3 2", "has 2 damaged blocks"];
        assert_shows(&mut showing(status, Instant::now()), &parts);
    }

    #[test]
    fn rates_are_of_the_last_interval_and_start_anew_with_the_process() {
        let after = |rounds: u64| {
            let mut status = healthy(1, 1);
            let (core, latency) =
                (&mut status.cores[0], &mut status.volumes[0].replicas[0].latency_ns);
            (core.busy_ns, core.operations) = (rounds * 500_000_000, rounds * 600);
            (latency.count, latency.max) = (rounds * 400 + 100, 9_000_000);
            latency.buckets = vec![(20_000, rounds * 400), (9_000_000, 100)];
            let (count, buckets) = (rounds * 400, vec![(5_000, rounds * 400)]);
            let volume = &mut status.volumes[0];
            volume.replicas[0].disk_ns =
                Latency { count, max: 5_000, buckets, ..Latency::default() };
            (volume.latency_ns.write.count, volume.bytes_written) = (count, rounds << 21);
            status
        };
        let start = Instant::now();
        let mut screen = showing(after(1), start);
        assert_shows(&mut screen, &["CPU 2 - - "]);
        screen.update(Ok(Sample { status: after(2), taken: start + Duration::from_secs(2) }));
        assert_shows(&mut screen, &["CPU 2 25% 300 ", " 200 1.0 GiB", " 200 20.0µs"]);
        screen.shows_latency = true;
        assert_shows(
            &mut screen,
            &["writes 200 1.0 MiB", "replica-0:7400 200 - 20.0µs 20.0µs 5.0µs -"],
        );
        screen.update(Ok(Sample { status: after(1), taken: start + Duration::from_secs(3) }));
        assert_shows(&mut screen, &["CPU 2 - - - "]);
    }
}
