//! A status as metrics. Their names and labels are a promise; `docs/monitoring.md` lists them.

use super::series::{Labelled, seconds};
use super::snapshots;
use crate::status::{
    CheckReason, CoreStatus, HardwareCount, ImageStatus, ReplicaState, ReplicaStatus, ScrubStatus,
    SpaceStatus, Stalls, Status, VolumeState, VolumeStatus, word,
};

const VOLUME_STATES: [VolumeState; 5] = [
    VolumeState::Serving,
    VolumeState::Recovering,
    VolumeState::NoQuorum,
    VolumeState::Fenced,
    VolumeState::Standby,
];
const REPLICA_STATES: [ReplicaState; 4] =
    [ReplicaState::Current, ReplicaState::Repairing, ReplicaState::Stale, ReplicaState::Down];

const CHECK_REASONS: [CheckReason; 4] =
    [CheckReason::Damaged, CheckReason::Changed, CheckReason::Unread, CheckReason::Unsummed];

pub(super) fn add_process(process: &mut Labelled, status: &Status) {
    let version = [("version", env!("CARGO_PKG_VERSION"))];
    process.with(&version).gauge("build_info", "Always 1.", 1.0);
    process.gauge(
        "etcd_unreachable",
        "Whether etcd is configured and does not answer.",
        status.etcd.as_ref().is_some_and(|etcd| !etcd.connected),
    );
    process.gauge(
        "etcd_relays",
        "The relays that etcd last knew, this one included.",
        status.etcd.as_ref().map_or(0, |etcd| etcd.relays.len()) as f64,
    );
    for file in &status.certificates {
        process.with(&[("key", &file.key)]).gauge(
            "certificate_expiry_timestamp_seconds",
            "When the certificates in the file of this config key expire.",
            file.expires_unix_ms as f64 / 1e3,
        );
    }
    for core in &status.cores {
        add_core(&mut process.with(&[("core", &core.core.to_string())]), core);
    }
}

pub(super) fn add_details(
    process: &mut Labelled,
    volumes: &[VolumeStatus],
    images: &[ImageStatus],
) {
    for volume in volumes {
        add_volume(&mut process.with(&[("volume", &volume.name)]), volume);
    }
    for image in images {
        let mut series = process.with(&[("volume", &image.volume), ("path", &image.path)]);
        let details = [("core", &*image.core.to_string()), ("store", &image.store)];
        series.with(&details).gauge("image_info", "1 for each open image.", 1.0);
        let help = "Whether its files are missing, or its disk has just failed.";
        series.gauge("image_fault", help, image.fault.is_some());
        series.gauge("image_full", "Whether its disk has only the reserve left.", image.full);
        let names = [
            "image_used_bytes",
            "image_promised_bytes",
            "image_free_bytes",
            "image_capacity_bytes",
        ];
        add_space(&mut series, names, image.space);
        for (name, help, count) in [
            ("image_reads_total", "The reads that relays have sent it.", image.reads),
            (
                "image_writes_total",
                "The writes and zeroings that relays have sent it.",
                image.writes,
            ),
            ("image_read_bytes_total", "What those reads asked for.", image.bytes_read),
            ("image_written_bytes_total", "What those writes carried.", image.bytes_written),
            (
                "image_log_records_total",
                "The records that it has written to its log.",
                image.log_records,
            ),
            ("image_syncs_total", "How often it has been synced.", image.syncs),
        ] {
            series.counter(name, help, count as f64);
        }
    }
}

fn add_volume(series: &mut Labelled, volume: &VolumeStatus) {
    series.with(&[("core", &volume.core.to_string())]).gauge("volume_info", "Always 1.", 1.0);
    for state in VOLUME_STATES {
        let help = "1 for the state that the volume is in, and 0 for the others.";
        series.with(&[("state", &word(state))]).gauge("volume_state", help, volume.state == state);
    }
    series.gauge(
        "volume_available",
        "Whether this relay serves it, or stands by for one that was elected to.",
        volume.state == VolumeState::Serving
            || (volume.state == VolumeState::Standby && volume.served_by.is_some()),
    );
    series.gauge(
        "volume_failures_tolerated",
        "How many more members can fail while it goes on serving.",
        volume.failures_tolerated as f64,
    );
    series.gauge("volume_members", "The replicas that belong to it.", volume.members as f64);
    let is_current =
        |replica: &&ReplicaStatus| replica.member && replica.state == ReplicaState::Current;
    let current = volume.replicas.iter().filter(is_current).count();
    series.gauge("volume_current_members", "The members that are current.", current as f64);
    series.gauge("volume_epoch", "Its epoch.", volume.epoch as f64);
    let controllers = volume.nvme_controllers.len() as f64;
    series.gauge("volume_nvme_controllers", "Its NVMe controllers on this relay.", controllers);
    if let Some(bytes) = volume.size_bytes {
        series.gauge("volume_size_bytes", "Its size.", bytes as f64);
    }
    series.gauge("volume_full", "Whether writes that need space are held back.", volume.full);
    let help = "What no reachable member has a good copy of.";
    series.gauge("volume_lost_bytes", help, volume.lost_bytes as f64);
    add_scrub(series, &volume.scrub);
    super::mirrors::add_volume(series, volume);
    snapshots::add_volume(series, volume);
    add_requests(series, volume);
    add_caps(series, volume);
    for replica in &volume.replicas {
        let mut series = series.with(&[("replica", &replica.address)]);
        add_replica(&mut series, replica);
        add_integrity(&mut series, replica);
        snapshots::add_replica(&mut series, replica);
    }
}

fn add_caps(series: &mut Labelled, volume: &VolumeStatus) {
    if let Some(cap) = volume.iops {
        series.gauge("volume_cap_requests", "The most requests that it gets in a second.", cap);
    }
    if let Some(cap) = volume.bandwidth_bytes {
        series.gauge("volume_cap_bytes", "The most that it moves in a second.", cap as f64);
    }
    let help = "For how long some request has waited for a cap.";
    series.counter("volume_cap_wait_seconds_total", help, seconds(volume.cap_wait_ns));
}

fn add_requests(series: &mut Labelled, volume: &VolumeStatus) {
    series.counter(
        "volume_read_bytes_total",
        "What its clients have read.",
        volume.bytes_read as f64,
    );
    series.counter(
        "volume_written_bytes_total",
        "What its clients have written.",
        volume.bytes_written as f64,
    );
    for (kind, latency) in volume.latency_ns.by_kind() {
        let help = "From a request's submission to the volume until its answer.";
        series.with(&[("kind", kind)]).histogram("volume_latency_seconds", help, latency);
    }
    let slowest = volume.slowest.first();
    for (stage, time) in [
        ("all", slowest.map(|request| request.latency_ns)),
        ("disk", slowest.and_then(|request| request.disk_ns)),
        ("network", slowest.and_then(|request| request.network_ns)),
    ] {
        let (name, help) = ("volume_slowest_request_seconds", "The slowest of the last minute.");
        series.with(&[("stage", stage)]).gauge(name, help, seconds(time.unwrap_or(0)));
    }
}

fn add_scrub(series: &mut Labelled, scrub: &ScrubStatus) {
    series.gauge("volume_scrub_running", "Whether a scrub or a check is under way.", scrub.running);
    let help = "The offset that the present scrub has reached.";
    series.gauge("volume_scrub_offset_bytes", help, scrub.bytes_done as f64);
    for (name, help, milliseconds) in [
        (
            "volume_scrub_period_seconds",
            "From one scrub's end to the next one's start.",
            scrub.every_ms,
        ),
        (
            "volume_scrub_due_timestamp_seconds",
            "When the next scrub is to start.",
            scrub.due_unix_ms,
        ),
        (
            "volume_scrub_finished_timestamp_seconds",
            "When the last scrub finished.",
            scrub.last_finished_unix_ms,
        ),
    ] {
        if let Some(milliseconds) = milliseconds {
            series.gauge(name, help, milliseconds as f64 / 1e3);
        }
    }
}

fn add_integrity(series: &mut Labelled, replica: &ReplicaStatus) {
    for (name, help, count) in [
        (
            "replica_bad_reads_total",
            "Reads that met a wrong checksum or an I/O error.",
            replica.bad_reads,
        ),
        ("replica_bad_blocks_total", "Bad blocks that were found on it.", replica.bad_blocks),
        ("replica_mended_blocks_total", "Bad blocks that were rewritten.", replica.mended_blocks),
        ("replica_rollbacks_total", "How often it has gone back in time.", replica.rollbacks),
        (
            "replica_image_changes_total",
            "How often its image was changed behind its back.",
            replica.image_changes,
        ),
    ] {
        series.counter(name, help, count as f64);
    }
    let help = "Blocks that are known to be bad now.";
    series.gauge("replica_damaged_blocks", help, replica.damaged_blocks as f64);
    for reason in CHECK_REASONS {
        let (name, help) =
            ("replica_needs_check", "1 for the reason why all its data is to be checked.");
        series.with(&[("reason", &word(reason))]).gauge(
            name,
            help,
            replica.needs_check == Some(reason),
        );
    }
    series.gauge(
        "replica_went_back",
        "Whether it has forgotten writes, and is not repaired yet.",
        replica.went_back,
    );
    series.gauge(
        "replica_forked",
        "Whether it holds another history than the volume.",
        replica.forked,
    );
    series.gauge("replica_full", "Whether its disk has only the reserve left.", replica.full);
    let names = [
        "replica_used_bytes",
        "replica_promised_bytes",
        "replica_free_bytes",
        "replica_capacity_bytes",
    ];
    add_space(series, names, replica.space);
}

fn add_space(series: &mut Labelled, names: [&'static str; 4], space: Option<SpaceStatus>) {
    let Some(space) = space else { return };
    let gauges = [
        ("What the image has allocated.", space.used_bytes),
        ("The sizes of all the images in its directory.", space.promised_bytes),
        ("What its process could still allocate.", space.free_bytes),
        ("The size of its file system or device.", space.capacity_bytes),
    ];
    for (name, (help, bytes)) in names.into_iter().zip(gauges) {
        series.gauge(name, help, bytes as f64);
    }
}

fn add_replica(series: &mut Labelled, replica: &ReplicaStatus) {
    for state in REPLICA_STATES {
        let help = "1 for the state that the replica is in, and 0 for the others.";
        series.with(&[("state", &word(state))]).gauge(
            "replica_state",
            help,
            replica.state == state,
        );
    }
    series.gauge("replica_member", "Whether it is known to be a member.", replica.member);
    series.gauge(
        "replica_lag_writes",
        "The writes that it is not known to have.",
        replica.lag_writes as f64,
    );
    series.gauge(
        "replica_oldest_write_age_seconds",
        "The age of the oldest write that it has not applied; 0 while it keeps moving.",
        replica.oldest_write_ms.unwrap_or(0) as f64 / 1e3,
    );
    let remaining =
        replica.repair.as_ref().map(|repair| repair.bytes_total.saturating_sub(repair.bytes_done));
    series.gauge(
        "replica_repair_remaining_bytes",
        "What its repair has yet to compare or copy.",
        remaining.unwrap_or(0) as f64,
    );
    series.counter(
        "replica_repair_copied_bytes_total",
        "What repairs have copied to it.",
        replica.repair_bytes_copied as f64,
    );
    series.counter(
        "replica_disconnections_total",
        "How often its connection has ended.",
        replica.disconnections as f64,
    );
    series.histogram(
        "replica_write_latency_seconds",
        "From a write's arrival at the relay until this replica has confirmed it.",
        &replica.latency_ns,
    );
    let help = "The part of that which the replica says it took itself.";
    series.histogram("replica_write_disk_seconds", help, &replica.disk_ns);
    let help = "The rest of a write's time on this replica: the way there and back.";
    series.histogram("replica_write_network_seconds", help, &replica.network_ns);
}

fn add_core(series: &mut Labelled, core: &CoreStatus) {
    let cpu = core.cpu.map_or_else(|| "any".into(), |cpu| cpu.to_string());
    series.with(&[("cpu", &cpu), ("poll", &core.poll)]).gauge("core_info", "Always 1.", 1.0);
    for (mode, time) in
        [("busy", core.busy_ns), ("idle", core.idle_ns), ("sleeping", core.sleeping_ns)]
    {
        let help = "Time in turns that did something, in turns that did not, and asleep.";
        series.with(&[("mode", mode)]).counter("core_time_seconds_total", help, seconds(time));
    }
    let longest = seconds(core.longest_turn_ns);
    series.gauge("core_longest_turn_seconds", "The longest busy turn so far.", longest);
    let (name, help) = ("core_recent_longest_turn_seconds", "The same, in the last 10 to 20 s.");
    series.gauge(name, help, seconds(core.recent_longest_turn_ns));
    let help = "The volumes, images and connections that are not parked.";
    series.gauge("core_awake", help, core.awake as f64);
    for (name, help, count) in [
        ("core_sleeps_total", "How often it has slept.", core.sleeps),
        ("core_polls_total", "Turns that found a completion.", core.polls),
        ("core_completions_total", "Completions, messages and NBD requests.", core.completions),
        ("core_operations_total", "Clients' requests, in pieces.", core.operations),
        ("core_read_bytes_total", "What clients have read.", core.bytes_read),
        ("core_written_bytes_total", "What clients have written.", core.bytes_written),
        (
            "core_copied_bytes_total",
            "Native and NVMe data that had to be copied.",
            core.bytes_copied,
        ),
        ("core_nvme_commands_total", "NVMe commands, on admin queues too.", core.nvme_commands),
        (
            "core_damaged_requests_total",
            "Native requests that did not have their checksum.",
            core.damaged_requests,
        ),
        ("core_nvme_errors_total", "NVMe commands that got an error status.", core.nvme_errors),
        ("core_sends_total", "Messages to the fabric.", core.sends),
        ("core_signalled_sends_total", "Signalled sends over verbs.", core.signalled_sends),
        ("core_inline_sends_total", "Inline sends over verbs.", core.inline_sends),
        ("core_doorbells_total", "Posts, socket writes and wake-ups of peers.", core.doorbells),
    ] {
        series.counter(name, help, count as f64);
    }
    let Stalls { credits, buffers, send_slots, window, caps, shares } = core.stalls;
    for (cause, count) in [
        ("credits", credits),
        ("buffers", buffers),
        ("send_slots", send_slots),
        ("window", window),
        ("caps", caps),
        ("shares", shares),
    ] {
        let help = "Waits for a resource.";
        series.with(&[("cause", cause)]).counter("core_stalls_total", help, count as f64);
    }
    for (event, count) in [
        ("cycles", core.cycles),
        ("instructions", core.instructions),
        ("cache_misses", core.cache_misses),
    ] {
        if let HardwareCount::Counted(count) = count {
            let (name, help) = ("core_hardware_events_total", "From perf_event, in user space.");
            series.with(&[("event", event)]).counter(name, help, count as f64);
        }
    }
}
