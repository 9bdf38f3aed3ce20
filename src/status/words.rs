//! How `status`, `top` and `events` put values into words.

use std::time::{Duration, SystemTime};

use tercet_control::status::SlowRequest;
pub(crate) use tercet_control::status::word;

/// The end of the year 9999, which is the last that RFC 3339 can write.
const UNIX_MS_MAX: u64 = 253_402_300_799_999;

/// A path or a peer's message must not steer the terminal, or forge a line.
pub(crate) fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { safe.extend(letter.escape_default()) } else { safe.push(letter) }
    }
    safe
}

pub(crate) fn time(unix_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms.min(UNIX_MS_MAX))
}

/// Formats a duration in its two largest units, as in `3m07s`.
pub(crate) fn span(seconds: u64) -> String {
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match (hours / 24, hours, minutes) {
        (100.., ..) => format!("{}d", hours / 24),
        (1.., ..) => format!("{}d{:02}h", hours / 24, hours % 24),
        (_, 1.., _) => format!("{hours}h{:02}m", minutes % 60),
        (.., 1..) => format!("{minutes}m{:02}s", seconds % 60),
        _ => format!("{seconds}s"),
    }
}

pub(crate) fn age(unix_ms: u64) -> String {
    span(time(unix_ms).elapsed().unwrap_or_default().as_secs())
}

pub(crate) fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(crate) fn slow_request(request: &SlowRequest) -> String {
    let [all, disk, network] = [Some(request.latency_ns), request.disk_ns, request.network_ns]
        .map(|time| Duration::from_nanos(time.unwrap_or(0)));
    let stages = request.replica.as_deref().map_or_else(String::new, |replica| {
        format!(": disk {disk:.1?} and network {network:.1?} of {}", printable(replica))
    });
    format!("a {} took {all:.1?}, {} ago{stages}", word(request.kind), age(request.unix_ms))
}
