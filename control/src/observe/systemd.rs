//! What systemd is told: that the process is ready, what it does, and that its cores still turn.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sd_notify::NotifyState;
use serde_json::json;
use tercet_engine::CoreHandle;

use super::Parts;
use crate::status::{Query, ReplicaState, Status, VolumeState};
use crate::support::off_thread;

const REPORT_EVERY: Duration = Duration::from_secs(1);
/// A core that sleeps turns once a second.
const STALLED_AFTER: Duration = Duration::from_secs(3);
/// The counts of volumes are kept for this many times as long as it took to gather them.
const REST_FACTOR: u32 = 200;
const REST_MAX: Duration = Duration::from_secs(30);
/// How much longer the start may take, from each report on.
const EXTENSION_US: u32 = 30_000_000;

/// Keeps systemd informed, from before the devices are prepared until the process ends.
pub(crate) async fn report(parts: Parts) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let watchdog = sd_notify::watchdog_enabled();
    let period = watchdog.map_or(REPORT_EVERY, |limit| REPORT_EVERY.min(limit / 4));
    let running = async {
        tokio::select! {
            biased;
            () = parts.runtime.until(|| parts.runtime.is_listening()) => {}
            () = report_start(&parts) => {}
        }
        report_service(&parts, period, watchdog.is_some()).await;
    };
    tokio::select! {
        biased;
        () = parts.runtime.until(|| parts.runtime.is_stopping()) => {}
        () = running => {}
    }
    // From this thread, since the process may end before another has run.
    _ = sd_notify::notify(&[NotifyState::Stopping, NotifyState::Status("stopping")]);
    // Cores end one by one now, and TimeoutStopSec= bounds the wait.
    loop {
        tokio::time::sleep(period).await;
        tell(&parts, "stopping".into(), watchdog.map(|_| NotifyState::Watchdog)).await;
    }
}

/// Erasing a device takes as long as it takes. Any other start keeps its time limit.
async fn report_start(parts: &Parts) {
    if parts.runtime.config.replicas.iter().all(|replica| replica.devices.is_empty()) {
        return std::future::pending().await;
    }
    loop {
        let extension = NotifyState::ExtendTimeoutUsec(EXTENSION_US);
        tell(parts, "preparing its block devices".into(), Some(extension)).await;
        tokio::time::sleep(REPORT_EVERY).await;
    }
}

/// Ready means listening, because a relay may wait for its replicas for ever.
async fn report_service(parts: &Parts, period: Duration, has_watchdog: bool) {
    let mut counts = Counts { text: String::new(), good_until: Instant::now() };
    tell(parts, counts.text(parts).await, Some(NotifyState::Ready)).await;
    let (mut fed_with, mut fed_at) = (vec![0; parts.runtime.cores.len()], Instant::now());
    loop {
        tokio::time::sleep(period).await;
        let clocks: Vec<_> = parts.runtime.cores.iter().map(time_counted).collect();
        let laggard = clocks.iter().zip(&fed_with).position(|(now, before)| now == before);
        let text = match laggard {
            Some(core) if fed_at.elapsed() >= STALLED_AFTER => {
                let text = format!("core {core} has stalled");
                parts.runtime.log.warn(format!(
                    "{text}: another task holds its CPU, or a disk under `store = \"mmap\"` hangs"
                ));
                text
            }
            _ => counts.text(parts).await,
        };
        if laggard.is_none() {
            (fed_with, fed_at) = (clocks, Instant::now());
        }
        let feed = (has_watchdog && laggard.is_none()).then_some(NotifyState::Watchdog);
        tell(parts, text, feed).await;
    }
}

/// The latest [`summary`], kept so that thousands of idle volumes cost no CPU each second.
struct Counts {
    text: String,
    good_until: Instant,
}

impl Counts {
    async fn text(&mut self, parts: &Parts) -> String {
        let began = Instant::now();
        if began >= self.good_until {
            self.text = summary(&parts.snapshot(&Query::default()).await);
            self.good_until = began + (began.elapsed() * REST_FACTOR).min(REST_MAX);
        }
        self.text.clone()
    }
}

/// The time that a core has accounted for, which rises with every turn of its loop.
fn time_counted(core: &CoreHandle) -> u64 {
    let counters = core.counters();
    counters.busy_ns.get() + counters.idle_ns.get() + counters.sleeping_ns.get()
}

/// Counts only, so that its length is bounded and no volume's name reaches systemd.
fn summary(status: &Status) -> String {
    let mut counts = BTreeMap::new();
    for volume in &status.volumes {
        let is_whole = volume.replicas.iter().all(|replica| replica.state == ReplicaState::Current);
        let state = match volume.state {
            VolumeState::Serving if !is_whole => "degraded".into(),
            state => json!(state).as_str().expect("a word").to_owned(),
        };
        *counts.entry(state).or_insert(0) += 1;
    }
    let counts: Vec<_> = counts.iter().map(|(state, count)| format!("{count} {state}")).collect();
    let volumes = if counts.is_empty() { "none".into() } else { counts.join(", ") };
    format!("volumes: {volumes}; images: {}", status.images.len())
}

/// Off this thread, because the socket blocks when systemd does not read it.
async fn tell(parts: &Parts, text: String, state: Option<NotifyState<'static>>) {
    let send = move || {
        let states: Vec<_> = state.into_iter().chain([NotifyState::Status(&text)]).collect();
        sd_notify::notify(&states)
    };
    if let Err(cause) = off_thread(send).await {
        parts.runtime.log.warn(format!("cannot reach systemd at $NOTIFY_SOCKET: {cause}"));
    }
}
