//! `tercet status`, for people.

use std::cmp::Reverse;
use std::time::Duration;

use tercet_control::config::Size;
use tercet_control::status::{
    CheckReason, ClientStatus, ClosedCopy, CoreStatus, EtcdStatus, HardwareCount, ImageStatus,
    Latency, NvmeController, PendingDeletion, Query, RegistrantStatus, RepairStatus, ReplicaStatus,
    ReservationStatus, ScrubStatus, SpaceStatus, Stalls, Status, VolumeState, VolumeStatus,
};

use super::health::{Health, headline, outlook, worst_first};
use super::words::{age, counted, printable, slow_request, span, time, word};
use super::{cluster, concerns, snapshots, transfers};

/// The JSON has more.
const SLOWEST_SHOWN: usize = 3;

/// With more volumes than this, their details are left to `--volume`.
const DETAILED_MAX: usize = 4;
/// The most lines of one kind, without `--all`.
pub(super) const LISTED_MAX: u16 = 12;

/// The verdict, a line for each of the worst volumes, the cluster, and only then the details.
pub(super) fn text(status: &Status, query: &Query) -> String {
    let (volumes, counts) = (worst_first(status), status.summary().all);
    let wanted = counts.total() - if query.unhealthy { counts.healthy } else { 0 };
    let most = query.limit.map_or(usize::MAX, usize::from);
    let has_details = |volume: &&VolumeStatus| {
        wanted <= DETAILED_MAX
            && (volume.state != VolumeState::Standby || !volume.nvme_controllers.is_empty())
    };
    let outline = |volume: &&VolumeStatus| {
        let is_told_here = wanted <= DETAILED_MAX && !has_details(volume);
        let placement = if is_told_here { placement(volume) } else { String::new() };
        let concerns: String =
            concerns::of_volume(volume).iter().map(|concern| format!("  {concern}\n")).collect();
        printable(&format!("volume {}: {}", volume.name, outlook(volume)))
            + "\n"
            + &concerns
            + &placement
    };
    let mut summary = headline(status) + "\n";
    summary.extend(volumes.iter().take(most).map(outline));
    if wanted > most {
        summary += &format!("volume: {} more; see --all, --filter or --volume\n", wanted - most);
    }
    summary += &first_few(
        &status.pending_deletions,
        most,
        "deleted volume",
        |PendingDeletion { name, replicas, .. }| {
            printable(&format!(
                "deleted volume {name}: its copies go when these are back: {}",
                replicas.join(", ")
            )) + "\n"
        },
    );
    summary.extend(status.etcd.iter().map(etcd));
    summary.extend(status.registration.iter().map(cluster::registration_line));
    if query.volume.is_none() {
        summary += &first_few(&cluster::relays(status), most, "relay", cluster::relay_line);
    }
    summary.extend(cluster::totals(&status.hosts).into_iter().map(|line| line + "\n"));
    let hosts = cluster::worst_hosts_first(&status.hosts);
    summary += &first_few(&hosts, most, "host", |host| cluster::host_line(host) + "\n");

    let mut images: Vec<_> = status.images.iter().collect();
    images.sort_by_key(|image| Reverse(Health::of_image(image)));
    let mut rest = first_few(&images, most, "image", |open| image(open));
    rest +=
        &first_few(&status.closed_copies, most, "closed copy", |ClosedCopy { path, .. }| {
            printable(&format!(
                "closed copy {path}: no relay uses it, as after its member was removed"
            )) + "\n"
        });
    rest.extend(status.cores.iter().map(core));
    let details = volumes.iter().copied().filter(has_details).map(|one| volume(one, most));
    let parts: Vec<_> = [summary].into_iter().chain(details).chain([rest]).collect();
    parts.join("\n")
}

fn first_few<T>(items: &[T], most: usize, kind: &str, describe: impl Fn(&T) -> String) -> String {
    let mut text: String = items.iter().take(most).map(describe).collect();
    if items.len() > most {
        text += &format!("{kind}: {} more; see --all\n", items.len() - most);
    }
    text
}

fn etcd(EtcdStatus { connected, reason, relays }: &EtcdStatus) -> String {
    let line = if *connected {
        format!("etcd: connected; relays: {}", relays.join(", "))
    } else {
        let reason = reason.as_ref().map_or_else(String::new, |reason| format!(": {reason}"));
        format!("etcd: not connected, so volumes may not fail over{reason}")
    };
    printable(&line) + "\n"
}

fn since(unix_ms: u64) -> String {
    format!("since {} ({})", humantime::format_rfc3339_seconds(time(unix_ms)), age(unix_ms))
}

fn volume(volume: &VolumeStatus, most: usize) -> String {
    let VolumeStatus { epoch, core, .. } = volume;
    let (name, state) = (printable(&volume.name), word(volume.state));
    let size =
        volume.size_bytes.map_or_else(|| "not found yet".into(), |bytes| Size(bytes).to_string());
    let replicas: String = volume.replicas.iter().map(replica).collect();
    let listed = match &volume.nvme_hosts[..] {
        [] if volume.restricted => "the hosts that it names".into(),
        [] => "any host".into(),
        hosts => hosts.join(", "),
    };
    let nqn = |nqn: &String| printable(&format!("  {:<9} {nqn}, for {listed}", "NVMe")) + "\n";
    let nqn: String = volume.nqn.iter().map(nqn).collect();
    let hosts: String = volume.nvme_controllers.iter().map(controller).collect();
    let (since, requests) = (since(volume.since_unix_ms), requests(volume));
    let others: Vec<_> = volume.clients.iter().filter(|client| client.protocol != "nvme").collect();
    let clients = first_few(
        &others,
        most,
        "  client",
        |ClientStatus { id, address, since_unix_ms, grant, read_only, .. }| {
            let grant = grant.as_ref().map(|name| format!(" as {name}")).unwrap_or_default();
            let (rights, age) = (if *read_only { ", read-only" } else { "" }, age(*since_unix_ms));
            printable(&format!("  {:<9} {id} at {address}{grant}{rights}, for {age}", "client"))
                + "\n"
        },
    );
    let scrub = format!("  {:<9} {}\n", "scrub", scrub(&volume.scrub));
    let snapshots =
        snapshots::summary(volume).map_or_else(String::new, |text| format!("  snapshots {text}\n"));
    let mirror = volume.mirror.as_ref().map(transfers::summary);
    let mirror = mirror.map_or_else(String::new, |text| format!("  mirror    {text}\n"));
    let (placement, caps, access) = (placement(volume), caps(volume), access(volume));
    let reservation = volume.reservation.as_ref().map(reservation).unwrap_or_default();
    format!(
        "{name}: {state} {since}, {size}, epoch {epoch}, core {core}\n{replicas}{requests}{caps}{scrub}{snapshots}{mirror}{placement}{access}{reservation}{clients}{nqn}{hosts}"
    )
}

/// Empty unless a host is registered.
fn reservation(ReservationStatus { kind, registrants, .. }: &ReservationStatus) -> String {
    let line = |RegistrantStatus { host_id, key, holder }: &RegistrantStatus| {
        let held = kind.filter(|_| *holder).map(|kind| format!(", holds {}", word(kind)));
        format!("  {:<9} {key} of the NVMe host {host_id}{}\n", "key", held.unwrap_or_default())
    };
    registrants.iter().map(line).collect()
}

/// Empty for a thin volume that was placed by address and prefers no relay.
fn placement(volume: &VolumeStatus) -> String {
    let parts = [
        volume.copies.map(|count| {
            format!("the cluster keeps {}, on {}", cluster::copies(count), volume.places.join(", "))
        }),
        volume.thick.then(|| "thick".into()),
        volume.prefer.as_ref().map(|relay| format!("prefers the relay {relay}")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    if parts.is_empty() {
        return String::new();
    }
    printable(&format!("  {:<9} {}", "placement", parts.join("; "))) + "\n"
}

/// Empty for a volume that any number of any clients may write.
fn access(volume: &VolumeStatus) -> String {
    let rules = [
        volume.restricted.then_some("only for the clients that it names"),
        volume.read_only.then_some("read-only"),
        volume.single_writer.then_some("one writer at a time"),
    ];
    let rules: Vec<_> = rules.into_iter().flatten().collect();
    if rules.is_empty() {
        return String::new();
    }
    format!("  {:<9} {}\n", "access", rules.join("; "))
}

/// Empty for a volume without any.
fn caps(volume: &VolumeStatus) -> String {
    let iops = volume.iops.map(|cap| format!("{cap} requests"));
    let bandwidth = volume.bandwidth_bytes.map(|cap| Size(cap).to_string());
    let caps: Vec<_> = iops.into_iter().chain(bandwidth).collect();
    if caps.is_empty() {
        return String::new();
    }
    let (caps, waited) = (caps.join(" and "), Duration::from_nanos(volume.cap_wait_ns));
    format!("  {:<9} {caps} a second; requests have waited for {waited:.1?}\n", "caps")
}

fn percentiles(latency: &Latency) -> String {
    let [p50, p99] = [latency.p50, latency.p99].map(Duration::from_nanos);
    format!("p50 {p50:.1?}, p99 {p99:.1?}")
}

fn requests(volume: &VolumeStatus) -> String {
    let kinds = volume.latency_ns.by_kind().into_iter().filter(|(_, latency)| latency.count > 0);
    let kinds = kinds.map(|(kind, latency)| {
        (kind, format!("{} so far, {}", latency.count, percentiles(latency)))
    });
    let slowest =
        volume.slowest.iter().take(SLOWEST_SHOWN).map(|request| ("slowest", slow_request(request)));
    kinds.chain(slowest).map(|(label, text)| format!("  {label:<9} {text}\n")).collect()
}

fn scrub(scrub: &ScrubStatus) -> String {
    let progress = match (scrub.running, Size(scrub.bytes_done)) {
        (true, done) => format!("running, at {done}; "),
        (false, Size(0)) => String::new(),
        (false, done) => format!("paused at {done}; "),
    };
    let every =
        scrub.every_ms.map_or("turned off".into(), |ms| format!("every {}", span(ms / 1000)));
    let last = scrub.last_finished_unix_ms;
    let last = last
        .map_or("none has finished yet".into(), |ms| format!("the last finished {} ago", age(ms)));
    format!("{progress}{every}; {last}")
}

fn space(space: SpaceStatus) -> String {
    let [used, promised, free, capacity] =
        [space.used_bytes, space.promised_bytes, space.free_bytes, space.capacity_bytes].map(Size);
    format!("{used} used, {promised} promised, {free} free of {capacity}")
}

fn blocks(replica: &ReplicaStatus) -> String {
    let (bad, reads) =
        (counted(replica.bad_blocks, "bad block"), counted(replica.bad_reads, "bad read"));
    format!("{bad} found, {} mended; {reads}", replica.mended_blocks)
}

fn controller(controller: &NvmeController) -> String {
    let NvmeController { id, host_nqn, address, listener, io_queues, ana_state, .. } = controller;
    let queues = counted(*io_queues as u64, "I/O queue");
    let line =
        format!("controller {id}: {host_nqn} at {address} on {listener}, {queues}, {ana_state}");
    format!("{:12}{}\n", "", printable(&line))
}

fn replica(replica: &ReplicaStatus) -> String {
    let (state, address) = (word(replica.state), printable(&replica.address));
    let latency = Some(&replica.latency_ns).filter(|latency| latency.count > 0).map(|latency| {
        let [all, disk, network] =
            [latency, &replica.disk_ns, &replica.network_ns].map(percentiles);
        format!("{all} (disk {disk}; network {network})")
    });
    let figures = [
        Some(format!("lag {}", counted(replica.lag_writes, "write"))),
        replica.oldest_write_ms.map(|age| format!("oldest write {:.1} s old", age as f64 / 1e3)),
        latency,
    ];
    let details = [
        replica.reason.as_deref().map(printable),
        replica.repair.as_ref().map(repair),
        Some(figures.into_iter().flatten().collect::<Vec<_>>().join(", ")),
        replica.space.map(space),
        Some(blocks(replica)),
        (replica.needs_check == Some(CheckReason::Unsummed)).then(|| {
            "unsummed: the relay is taking its first checksums from a comparison of the copies"
                .into()
        }),
    ];
    let details: String =
        details.into_iter().flatten().map(|detail| format!("{:12}{detail}\n", "")).collect();
    let standing = if replica.member { "" } else { ", not counted as a member" };
    format!("  {state:<9} {address} {}{standing}\n{details}", since(replica.since_unix_ms))
}

fn repair(repair: &RepairStatus) -> String {
    let left =
        repair.seconds_left.map_or_else(String::new, |left| format!(", about {} left", span(left)));
    format!("repaired {} of {}{left}", Size(repair.bytes_done), Size(repair.bytes_total))
}

fn image(image: &ImageStatus) -> String {
    let ImageStatus { path, store, core, .. } = image;
    let details = [concerns::of_image(image), image.space.map(space)].into_iter().flatten();
    let details: String = details.map(|detail| format!("; {detail}")).collect();
    let (read, written) = (Size(image.bytes_read), Size(image.bytes_written));
    let [reads, writes, records, syncs] = [
        (image.reads, "read"),
        (image.writes, "write"),
        (image.log_records, "log record"),
        (image.syncs, "sync"),
    ]
    .map(|(count, noun)| counted(count, noun));
    format!(
        "image {}: store {store}, core {core}{details}\n  \
         {reads} of {read}, {writes} of {written}; {records}, {syncs}\n",
        printable(path)
    )
}

fn core(status: &CoreStatus) -> String {
    let CoreStatus { core, poll, operations, sleeps, completions_per_poll, .. } = status;
    let CoreStatus { sends, doorbells, signalled_sends, inline_sends, .. } = status;
    let Stalls { credits, buffers, send_slots, window, caps, shares } = status.stalls;
    let cpu = status.cpu.map_or_else(|| "any CPU".into(), |cpu| format!("CPU {cpu}"));
    let (read, written) = (Size(status.bytes_read), Size(status.bytes_written));
    let times = [status.busy_ns, status.idle_ns, status.sleeping_ns].map(|time| time as f64);
    let [busy, idle, sleeping] =
        times.map(|time| 100.0 * time / times.iter().sum::<f64>().max(1.0));
    let [longest, recent] =
        [status.longest_turn_ns, status.recent_longest_turn_ns].map(Duration::from_nanos);
    let [cycles, instructions, misses] = [status.cycles, status.instructions, status.cache_misses]
        .map(|count| match count {
            HardwareCount::Counted(count) => count.to_string(),
            HardwareCount::Unavailable => "unavailable".into(),
        });
    let nvme = match (status.nvme_commands, status.nvme_errors) {
        (0, _) => String::new(),
        (commands, errors) => {
            format!("  NVMe: {}, {}\n", counted(commands, "command"), counted(errors, "error"))
        }
    };
    format!(
        "core {core}: {cpu}, {poll}, {operations} operations, {read} read, {written} written, {sleeps} sleeps\n  \
         {busy:.1}% busy, {idle:.1}% idle, {sleeping:.1}% asleep; longest turn {longest:.1?}, lately {recent:.1?}; \
         {completions_per_poll:.1} completions a poll\n  \
         {sends} sends: {signalled_sends} signalled, {inline_sends} inline, {doorbells} doorbells\n  \
         stalls: {credits} for credits, {buffers} for buffers, {send_slots} for send slots, {window} for the window, \
         {caps} for caps, {shares} for neighbours\n  \
         cycles {cycles}, instructions {instructions}, cache misses {misses}\n{nvme}"
    )
}

#[cfg(test)]
mod tests {
    use tercet_control::status::{HostState, ReplicaState};

    use super::super::examples::{healthy, host};
    use super::*;

    fn text(status: &Status) -> String {
        super::text(status, &Query { limit: Some(LISTED_MAX), ..Query::default() })
    }

    fn stand_by(status: &mut Status, served_by: Option<&str>) {
        let volume = &mut status.volumes[1];
        (volume.state, volume.served_by) = (VolumeState::Standby, served_by.map(Into::into));
        (volume.members, volume.replicas) = (0, Vec::new());
    }

    fn add_newcomer(status: &mut Status) {
        let mut newcomer = healthy(1, 1).volumes.remove(0).replicas.remove(0);
        (newcomer.state, newcomer.member) = (ReplicaState::Repairing, false);
        status.volumes[1].replicas.push(newcomer);
    }

    #[track_caller]
    fn check(change: impl FnOnce(&mut Status), code: u8, part: &str) {
        let mut status = healthy(2, 1);
        change(&mut status);
        let text = text(&status);
        assert_eq!(Health::of(&status) as u8, code, "{text}");
        assert!(text.starts_with(["healthy: ", "degraded: ", "down: "][code as usize]), "{text}");
        assert!(text.contains(part), "{text}");
    }

    #[test]
    fn the_details_say_how_a_volume_is_placed() {
        assert!(!text(&healthy(1, 1)).contains("placement"));
        let place = |status: &mut Status| {
            let volume = &mut status.volumes[1];
            (volume.copies, volume.thick, volume.prefer) = (Some(3), true, Some("a".into()));
            volume.places = ["h1", "h2", "h3"].map(Into::into).into();
        };
        let line =
            "placement the cluster keeps 3 copies, on h1, h2, h3; thick; prefers the relay a\n";
        check(place, 0, line);
        let place_on_standby = |status: &mut Status| {
            place(status);
            stand_by(status, Some("a"));
        };
        check(place_on_standby, 0, &format!("served by a\n  {line}"));
    }

    #[test]
    fn the_verdict_follows_members_standbys_and_etcd() {
        check(|_| {}, 0, "2 of 2 volumes serving\nvolume v0: serving, can take 1 more failure;");
        check(|status| status.volumes.clear(), 0, "no volume, 0 images open");
        check(add_newcomer, 0, "not counted as a member");
        check(|status| stand_by(status, Some("b")), 0, "v1: standby, served by b");
        check(|status| stand_by(status, None), 2, "1 down\nvolume v1: NOT SERVING, standby");
        check(|status| status.volumes[1].state = VolumeState::Fenced, 2, "NOT SERVING, fenced");
        check(|status| status.volumes[1].members = 4, 1, "3 of 4 members");
        check(|status| status.volumes[1].replicas[0].member = false, 1, "2 of 3 members");
        check(|status| status.volumes[1].replicas[0].state = ReplicaState::Stale, 1, "\n  stale ");
        check(|status| status.volumes[1].replicas[0].oldest_write_ms = Some(1500), 1, "1.5 s old");
        let etcd =
            |connected| Some(EtcdStatus { connected, reason: None, relays: vec!["a".into()] });
        check(|status| status.etcd = etcd(true), 0, "etcd: connected; relays: a");
        check(|status| status.etcd = etcd(false), 1, "volumes may not fail over");
    }

    #[test]
    fn damage_and_full_disks_are_not_healthy_and_name_their_replica() {
        let with = |change: fn(&mut ReplicaStatus), code, part: &str| {
            check(|status| change(&mut status.volumes[1].replicas[2]), code, part);
        };
        with(|it| it.damaged_blocks = 2, 1, "replica-2:7400 has 2 damaged blocks; run");
        with(|it| it.needs_check = Some(CheckReason::Damaged), 1, "replica-2:7400 has many bad");
        with(|it| it.needs_check = Some(CheckReason::Changed), 1, "replica-2:7400 may have been");
        with(|it| it.went_back = true, 1, "replica-2:7400 went back in time");
        with(|it| it.full = true, 1, "replica-2:7400 has a full disk; trim");
        with(|it| it.needs_check = Some(CheckReason::Unsummed), 0, "its first checksums");
        with(|it| (it.bad_blocks, it.mended_blocks) = (3, 3), 0, "3 bad blocks found, 3 mended");
        check(|status| status.volumes[1].lost_bytes = 4096, 1, "4.0 KiB are lost");
        check(|status| status.volumes[1].has_more_damage = true, 1, "more bad blocks");
        check(|status| status.volumes[1].damaged_chunks = 1, 1, "1 chunk may have");
        check(|status| status.volumes[1].full = true, 1, "are held back");
    }

    #[test]
    fn a_standby_shares_the_verdict_of_the_serving_relay() {
        let degrade = |status: &mut Status| {
            stand_by(status, Some("b"));
            let view = r#"{"state": "serving", "degraded": true, "members": 3, "current_members": 2, "failures_tolerated": 0}"#;
            status.volumes[1].cluster = serde_json::from_str(view).unwrap();
        };
        check(degrade, 1, "v1: standby, served by b, where it is degraded; 2 of 3");
    }

    #[test]
    fn many_volumes_give_a_short_text_with_the_worst_first() {
        let mut status = healthy(1000, 1);
        status.volumes[600].members = 4;
        (status.volumes[700].members, status.volumes[700].failures_tolerated) = (4, 0);
        assert!(super::text(&status, &Query::default()).contains("volume v999:"));
        let text = text(&status);
        assert!(text.lines().count() < 25 && text.contains("988 more"), "{text}");
        assert!(text.lines().nth(1).unwrap().starts_with("volume v700:"), "{text}");
    }

    #[test]
    fn a_host_that_is_gone_counts_until_its_copies_are_rebuilt() {
        let with = |state, copies| {
            move |status: &mut Status| {
                status.hosts = vec![host("h0", HostState::Up, 2), host("h1", state, copies)];
            }
        };
        check(with(HostState::Up, 2), 0, "6.0 GiB free of 8.0 GiB; 12.0 GiB promised, 1.5 times");
        check(with(HostState::Away, 2), 1, "2 of 2 volumes serving; 1 host away\n");
        check(with(HostState::Lost, 2), 1, "GiB\nhost h1 in z: lost for ");
        check(with(HostState::Lost, 0), 0, "hosts: 1 up, 1 lost, in 1 zone\n");
        check(with(HostState::Draining, 2), 0, "3.0 GiB free of 4.0 GiB; 6.0 GiB promised");
    }

    #[test]
    fn a_reason_stays_text() {
        let reason = Some("a\n\x1b[2J".into());
        check(|status| status.volumes[0].replicas[0].reason = reason, 0, r"a\n\u{1b}[2J");
    }
}
