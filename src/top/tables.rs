//! The tables of `top`. Each fits 80 columns, and leaves out its last ones where there are fewer.

use std::time::Duration;

use ratatui::layout::Constraint;
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Row, Table};
use tercet_control::config::Size;
use tercet_control::status::{
    CoreStatus, Counts, HostStatus, ImageStatus, Latency, SpaceStatus, Status, VolumeState,
    VolumeStatus,
};

use super::rates::{Change, Rates};
use crate::status::cluster::overcommitment;
use crate::status::health::Health;
use crate::status::words::{age, printable, span, word};

const NAME_WIDTH_MIN: u16 = 12;
const NAME_WIDTH_MAX: u16 = 60;

pub(super) fn colour(health: Health) -> Style {
    match health {
        Health::Healthy => Style::new(),
        Health::Degraded => Style::new().fg(Color::Yellow),
        Health::Down => Style::new().fg(Color::Red),
    }
}

/// In a cluster, the relay takes the place of the epoch.
pub(super) fn volumes(
    volumes: &[&VolumeStatus],
    has_etcd: bool,
    rates: &Rates,
    width: u16,
) -> Table<'static> {
    let columns = [
        ("STATE", 10),
        ("CAN LOSE", 8),
        ("KEEP UP", 7),
        ("FOR", 6),
        ("WRITES/S", 8),
        ("SIZE", 10),
        if has_etcd { ("RELAY", 10) } else { ("EPOCH", 5) },
        ("CORE", 4),
    ];
    let rows = volumes.iter().map(|&volume| {
        let members = match volume.state {
            VolumeState::Standby => {
                volume.cluster.as_ref().map(|it| (it.current_members, it.members))
            }
            _ => Some((volume.sound_members(), volume.members)),
        };
        let relay = volume.served_by.as_deref().map(|name| ending(name, 10));
        let writes = rates.of_volume(volume).rate(|volume| volume.latency_ns.write.count);
        let cells = [
            word(volume.state),
            dash(members.map(|_| volume.margin())),
            dash(members.map(|(sound, all)| format!("{sound}/{all}"))),
            age(volume.since_unix_ms),
            dash(writes.map(number)),
            dash(volume.size_bytes.map(Size)),
            if has_etcd { dash(relay) } else { volume.epoch.to_string() },
            volume.core.to_string(),
        ];
        (volume.name.clone(), cells, Health::of_volume(volume))
    });
    table("VOLUME", columns, rows, width)
}

pub(super) fn hosts(hosts: &[&HostStatus], width: u16) -> Table<'static> {
    let columns = [
        ("ZONE", 8),
        ("STATE", 8),
        ("COPIES", 6),
        ("TO MOVE", 7),
        ("FREE", 10),
        ("PROMISED", 10),
        ("TIMES", 5),
        ("CAPACITY", 10),
        ("FOR", 6),
    ];
    let rows = hosts.iter().map(|&host| {
        let cells = [
            dash(host.zone.as_deref().map(|zone| ending(zone, 8))),
            word(host.state),
            number(host.copies as f64),
            number(host.copies_to_move as f64),
            Size(host.free_bytes).to_string(),
            Size(host.promised_bytes).to_string(),
            format!("{:.1}", overcommitment(host.promised_bytes, host.capacity_bytes)),
            Size(host.capacity_bytes).to_string(),
            age(host.since_unix_ms),
        ];
        (host.name.clone(), cells, Health::of_host(host))
    });
    table("HOST", columns, rows, width)
}

pub(super) fn relays(relays: &[(String, Counts)], width: u16) -> Table<'static> {
    let rows = relays.iter().map(|(name, counts)| {
        (name.clone(), [counts.total(), counts.degraded].map(|it| it.to_string()), counts.worst())
    });
    table("RELAY", [("VOLUMES", 7), ("DEGRADED", 8)], rows, width)
}

pub(super) fn replicas(volume: &VolumeStatus, rates: &Rates, width: u16) -> Table<'static> {
    let columns = [
        ("STATE", 9),
        ("FOR", 6),
        ("LAG", 6),
        ("OLDEST", 6),
        ("WRITES/S", 8),
        ("P99", 7),
        ("REPAIR", 10),
    ];
    let rows = volume.replicas.iter().map(|replica| {
        let oldest = replica.oldest_write_ms.map(|age| match age {
            ..60_000 => format!("{:.1}s", age as f64 / 1e3),
            _ => span(age / 1000),
        });
        let repair = replica.repair.as_ref().map(|repair| {
            let left =
                repair.seconds_left.map_or_else(String::new, |left| format!(" {}", span(left)));
            format!("{}%{left}", 100 * repair.bytes_done / repair.bytes_total.max(1))
        });
        let latency = rates.of_replica(volume, replica).of(|replica| &replica.latency_ns);
        let cells = [
            word(replica.state),
            age(replica.since_unix_ms),
            number(replica.lag_writes as f64),
            dash(oldest),
            dash(latency.rate(|latency| latency.count).map(number)),
            percentile(&latency, 99),
            dash(repair),
        ];
        (replica.address.clone(), cells, Health::of_replica(replica))
    });
    table("REPLICA", columns, rows, width)
}

/// The volume's requests, and then each replica's part in its writes.
pub(super) fn latencies(volume: &VolumeStatus, rates: &Rates, width: u16) -> Table<'static> {
    let columns =
        [("OPS/S", 6), ("BYTES/S", 10), ("P50", 7), ("P99", 7), ("DISK P99", 8), ("NET P99", 7)];
    let cells = |latency: Change<'_, Latency>, bytes: Option<f64>, [disk, network]: [String; 2]| {
        let rate = dash(latency.rate(|latency| latency.count).map(number));
        [rate, size(bytes), percentile(&latency, 50), percentile(&latency, 99), disk, network]
    };
    let own = rates.of_volume(volume);
    let requests = [
        ("reads", own.of(|it| &it.latency_ns.read), own.rate(|it| it.bytes_read)),
        ("writes", own.of(|it| &it.latency_ns.write), own.rate(|it| it.bytes_written)),
        ("flushes", own.of(|it| &it.latency_ns.flush), None),
    ];
    let requests = requests.into_iter().map(|(name, latency, bytes)| {
        (name.into(), cells(latency, bytes, Default::default()), Health::Healthy)
    });
    let replicas = volume.replicas.iter().map(|replica| {
        let change = rates.of_replica(volume, replica);
        let parts = [change.of(|it| &it.disk_ns), change.of(|it| &it.network_ns)];
        let cells =
            cells(change.of(|it| &it.latency_ns), None, parts.map(|it| percentile(&it, 99)));
        (replica.address.clone(), cells, Health::of_replica(replica))
    });
    table("LATENCY OF", columns, requests.chain(replicas), width)
}

/// The table of each replica's space and counts of blocks.
pub(super) fn disks(volume: &VolumeStatus, width: u16) -> Table<'static> {
    let columns =
        [("USED", 10), ("PROMISED", 10), ("FREE", 10), ("BAD", 6), ("MENDED", 6), ("DAMAGED", 7)];
    let rows = volume.replicas.iter().map(|replica| {
        let [used, promised, free] = space(replica.space);
        let counts = [replica.bad_blocks, replica.mended_blocks, replica.damaged_blocks];
        let [bad, mended, damaged] = counts.map(|count| number(count as f64));
        let cells = [used, promised, free, bad, mended, damaged];
        (replica.address.clone(), cells, Health::of_replica(replica))
    });
    table("DISK OF", columns, rows, width)
}

pub(super) fn images(images: &[ImageStatus], rates: &Rates, width: u16) -> Table<'static> {
    let columns =
        [("STORE", 7), ("CORE", 4), ("OPS/S", 6), ("USED", 10), ("PROMISED", 10), ("FREE", 10)];
    let rows = images.iter().map(|image| {
        let [used, promised, free] = space(image.space);
        let load = dash(rates.of_image(image).rate(|it| it.reads + it.writes).map(number));
        let cells = [image.store.clone(), image.core.to_string(), load, used, promised, free];
        (image.path.clone(), cells, Health::of_image(image))
    });
    table("IMAGE", columns, rows, width)
}

fn space(space: Option<SpaceStatus>) -> [String; 3] {
    let bytes = space.map(|space| [space.used_bytes, space.promised_bytes, space.free_bytes]);
    std::array::from_fn(|index| dash(bytes.map(|bytes| Size(bytes[index]))))
}

/// A process that relays no volume has no clients, so it shows what its images are asked.
pub(super) fn cores(status: &Status, rates: &Rates, width: u16) -> Table<'static> {
    let columns = [
        ("BUSY", 4),
        ("OPS/S", 6),
        ("READ/S", 10),
        ("WRITTEN/S", 10),
        ("STALLS/S", 8),
        ("SLEEPS/S", 8),
        ("MAX TURN", 8),
    ];
    let rows = status.cores.iter().map(|core| {
        let rate = |count: fn(&CoreStatus) -> u64| rates.of_core(core).rate(count);
        let load = |of_clients, of_image: fn(&ImageStatus) -> u64| {
            let images =
                status.images.iter().filter(|it| it.core == core.core && status.volumes.is_empty());
            let images = images.filter_map(|image| rates.of_image(image).rate(of_image));
            rate(of_clients).map(|own| images.fold(own, |all, more| all + more))
        };
        let cells = [
            dash(rate(|core| core.busy_ns).map(|busy| format!("{:.0}%", (busy / 1e7).min(100.0)))),
            dash(load(|core| core.operations, |image| image.reads + image.writes).map(number)),
            size(load(|core| core.bytes_read, |image| image.bytes_read)),
            size(load(|core| core.bytes_written, |image| image.bytes_written)),
            dash(rate(stalls).map(number)),
            dash(rate(|core| core.sleeps).map(number)),
            format!("{:.1?}", Duration::from_nanos(core.recent_longest_turn_ns)),
        ];
        let cpu = core.cpu.map_or_else(String::new, |cpu| format!(" on CPU {cpu}"));
        (format!("{}{cpu}", core.core), cells, Health::Healthy)
    });
    table("CORE", columns, rows, width)
}

fn percentile(latency: &Change<'_, Latency>, percent: u64) -> String {
    dash(latency.percentile(percent).map(|time| format!("{time:.1?}")))
}

fn size(bytes: Option<f64>) -> String {
    dash(bytes.map(|bytes| Size(bytes as u64)))
}

fn stalls(CoreStatus { stalls, .. }: &CoreStatus) -> u64 {
    stalls.credits
        + stalls.buffers
        + stalls.send_slots
        + stalls.window
        + stalls.caps
        + stalls.shares
}

fn dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

fn number(value: f64) -> String {
    match value {
        ..1e4 => format!("{value:.0}"),
        ..1e6 => format!("{:.0}k", value / 1e3),
        ..1e9 => format!("{:.1}M", value / 1e6),
        _ => format!("{:.1}G", value / 1e9),
    }
}

/// A name, and then columns of a fixed width. A figure is shown whole or not at all.
fn table<const COUNT: usize>(
    title: &str,
    columns: [(&str, u16); COUNT],
    rows: impl Iterator<Item = (String, [String; COUNT], Health)>,
    width: u16,
) -> Table<'static> {
    let (mut name_width, mut shown) = (width, 0);
    while shown < COUNT && name_width > NAME_WIDTH_MIN + columns[shown].1 {
        name_width -= columns[shown].1 + 1;
        shown += 1;
    }
    let name_width = name_width.min(NAME_WIDTH_MAX);
    let row = |name: &str, cells: [String; COUNT]| {
        let cells = cells.into_iter().take(shown).map(|cell| Line::from(cell).right_aligned());
        Row::new([Line::from(ending(name, name_width.into()))].into_iter().chain(cells))
    };
    let widths = [name_width].into_iter().chain(columns[..shown].iter().map(|column| column.1));
    let rows = rows.map(|(name, cells, health)| row(&name, cells).style(colour(health)));
    Table::new(rows, widths.map(Constraint::Length))
        .header(row(title, columns.map(|column| column.0.into())).style(Style::new().bold()))
}

/// Addresses and paths differ at their ends.
fn ending(name: &str, width: usize) -> String {
    let (name, columns) = (printable(name), |text: &str| Line::from(text).width());
    if columns(&name) <= width {
        return name;
    }
    let ends = name.char_indices().rev().map(|(start, _)| &name[start..]);
    format!("…{}", ends.take_while(|end| columns(end) < width).last().unwrap_or(""))
}
