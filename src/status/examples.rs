//! Statuses for tests.

use serde_json::json;
use tercet_control::status::{HostState, HostStatus, Latencies, Latency, Status};

/// It has 4 GiB, and has promised 3 GiB to each copy.
pub(crate) fn host(name: &str, state: HostState, copies: u64) -> HostStatus {
    let host = json!({
        "name": name, "zone": "z", "address": format!("tcp:{name}:7400"), "state": state,
        "since_unix_ms": 0, "copies": copies, "copies_to_move": 0,
        "promised_bytes": (3 * copies) << 30, "promised_limit_bytes": 8u64 << 30,
        "free_bytes": 3u64 << 30, "capacity_bytes": 4u64 << 30,
    });
    serde_json::from_value(host).unwrap()
}

/// Healthy, with volumes `v0`, `v1` and so on, of three replicas each.
pub(crate) fn healthy(volumes: usize, cores: usize) -> Status {
    let replica = |index: usize| {
        json!({
            "address": format!("tcp:replica-{index}:7400"), "state": "current", "member": true,
            "since_unix_ms": 0, "lag_writes": 0, "repair_bytes_copied": 0, "disconnections": 0,
            "bad_reads": 0, "bad_blocks": 0, "mended_blocks": 0, "damaged_blocks": 0,
            "lost_snapshot_blocks": 0, "has_lost_snapshots": false,
            "full": false, "went_back": false, "forked": false, "rollbacks": 0, "image_changes": 0,
            "latency_ns": Latency::default(), "disk_ns": Latency::default(),
            "network_ns": Latency::default(),
        })
    };
    let volume = |index: usize| {
        json!({
            "name": format!("v{index}"), "state": "serving", "since_unix_ms": 0, "members": 3,
            "failures_tolerated": 1, "epoch": 1, "size_bytes": 1 << 30, "core": 0,
            "places": [], "clients": [], "nvme_hosts": [], "restricted": false, "read_only": false, "single_writer": false,
            "nvme_controllers": [], "full": false, "lost_bytes": 0, "thick": false,
            "lost_ranges": [], "damaged_chunks": 0, "has_more_damage": false,
            "bytes_read": 0, "bytes_written": 0, "latency_ns": Latencies::default(), "slowest": [],
            "snapshots": { "keep": 24 }, "cap_wait_ns": 0,
            "scrub": { "running": false, "bytes_done": 0 },
            "durability": "flush", "repair_rate_bytes": 1 << 20, "replicas": ([0, 1, 2].map(replica)),
        })
    };
    let core = |index: usize| {
        let mut core = json!({
            "core": index, "cpu": index + 2, "poll": "busy",
            "stalls": { "credits": 0, "buffers": 0, "send_slots": 0, "window": 0, "caps": 0, "shares": 0 },
        });
        let counters = "busy_ns idle_ns sleeping_ns sleeps longest_turn_ns awake polls completions \
                        completions_per_poll operations bytes_read bytes_written bytes_copied \
                        damaged_requests nvme_commands nvme_errors recent_longest_turn_ns \
                        sends doorbells signalled_sends inline_sends cycles instructions cache_misses";
        counters.split(' ').for_each(|counter| core[counter] = 0.into());
        core
    };
    let volumes: Vec<_> = (0..volumes).map(volume).collect();
    let cores: Vec<_> = (0..cores).map(core).collect();
    let status = json!({ "volumes": volumes, "images": [], "closed_copies": [], "pending_deletions": [], "hosts": [], "cores": cores });
    serde_json::from_str(&status.to_string()).unwrap()
}
