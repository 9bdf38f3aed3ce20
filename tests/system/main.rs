//! tercet as users run it: real processes, real clients, and the RDMA lab.

#![forbid(unsafe_code)]

mod access;
mod api;
mod attach;
mod backup;
mod bench_fabric;
mod bench_volume;
#[cfg(feature = "etcd")]
mod c_library;
mod catalogue;
mod clients;
mod clones;
#[cfg(feature = "etcd")]
mod cluster_view;
mod command_line;
mod counters;
mod deployment;
mod device_errors;
mod devices;
mod doctor;
mod encryption;
mod eviction;
mod fabric;
#[cfg(feature = "etcd")]
mod failover;
mod files;
mod floors;
mod full_disks;
mod golden;
mod handshakes;
mod hardware;
#[cfg(feature = "etcd")]
mod healing;
#[cfg(feature = "etcd")]
mod hosts;
mod idle_images;
mod import;
mod log_readers;
mod machines;
mod many_volumes;
mod members;
mod metrics;
mod mirror;
mod namespaces;
mod native;
mod native_abuse;
mod native_closing;
mod nbd_closing;
mod nbd_fencing;
mod nbd_handshake;
mod nbd_requests;
mod nbd_sparse;
mod networks;
mod nvme_abuse;
mod nvme_access;
mod nvme_admin;
mod nvme_compare;
mod nvme_connect;
#[cfg(feature = "etcd")]
mod nvme_failover;
mod nvme_io;
mod nvme_limits;
#[cfg(feature = "verbs")]
mod nvme_linux;
mod nvme_login;
mod nvme_paths;
mod nvme_reservations;
mod offline;
mod peers;
mod postgres;
mod power;
mod recovery;
mod repair;
mod replication;
mod resources;
mod rollback;
mod rot;
mod scrub;
mod shares;
mod snapshot_faults;
mod snapshot_reads;
mod snapshots;
mod sparse;
#[cfg(feature = "etcd")]
mod succession;
mod support;
mod tampering;
mod tls;
mod unaligned;
mod verify;
mod volumes;
mod watching;

/// One machine serves them all, because a boot costs as much as a test.
#[test]
fn all_lab_tests_pass() {
    support::lab::run(support::lab::run_ignored_tests);
}
