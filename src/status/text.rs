//! `tercet status`, for people.

use std::time::Duration;

use tercet_control::config::Size;
use tercet_control::status::{
    CoreStatus, HardwareCount, ImageStatus, RepairStatus, ReplicaStatus, Stalls, Status,
    VolumeStatus,
};

pub(crate) fn text(status: &Status) -> String {
    let volumes = status.volumes.iter().map(volume);
    volumes.chain(status.images.iter().map(image)).chain(status.cores.iter().map(core)).collect()
}

/// A state is spelled as in the JSON.
fn word(state: serde_json::Result<serde_json::Value>) -> String {
    state.ok().and_then(|state| state.as_str().map(String::from)).expect("a state is a string")
}

fn volume(volume: &VolumeStatus) -> String {
    let VolumeStatus { name, epoch, core, .. } = volume;
    let state = word(serde_json::to_value(volume.state));
    let size =
        volume.size_bytes.map_or_else(|| "not found yet".into(), |bytes| Size(bytes).to_string());
    let replicas: String = volume.replicas.iter().map(replica).collect();
    let reason = volume.reason.as_ref().map_or_else(String::new, |reason| format!("  {reason}\n"));
    format!("volume {name}: {state}, {size}, epoch {epoch}, core {core}\n{reason}{replicas}")
}

fn replica(replica: &ReplicaStatus) -> String {
    let lag =
        replica.oldest_write_ms.map(|age| format!("oldest write {:.1} s old", age as f64 / 1e3));
    let latency = Some(&replica.latency_ns).filter(|latency| latency.count > 0).map(|latency| {
        let [p50, p99] = [latency.p50, latency.p99].map(Duration::from_nanos);
        format!("p50 {p50:.1?}, p99 {p99:.1?}")
    });
    let details = [replica.reason.clone(), replica.repair.as_ref().map(repair), lag, latency];
    let details: String =
        details.into_iter().flatten().map(|detail| format!(" ({detail})")).collect();
    format!("  {:<9} {}{details}\n", word(serde_json::to_value(replica.state)), replica.address)
}

fn repair(repair: &RepairStatus) -> String {
    let left =
        repair.seconds_left.map_or_else(String::new, |left| format!(", about {left} s left"));
    format!("{} of {}{left}", Size(repair.bytes_done), Size(repair.bytes_total))
}

fn image(ImageStatus { path, store, core, .. }: &ImageStatus) -> String {
    format!("image {path}: store {store}, core {core}\n")
}

fn core(status: &CoreStatus) -> String {
    let CoreStatus { core, poll, operations, sleeps, completions_per_poll, .. } = status;
    let CoreStatus { sends, doorbells, signalled_sends, inline_sends, .. } = status;
    let Stalls { credits, buffers, send_slots, window } = status.stalls;
    let cpu = status.cpu.map_or_else(|| "any CPU".into(), |cpu| format!("CPU {cpu}"));
    let (read, written) = (Size(status.bytes_read), Size(status.bytes_written));
    let times = [status.busy_ns, status.idle_ns, status.sleeping_ns].map(|time| time as f64);
    let [busy, idle, sleeping] =
        times.map(|time| 100.0 * time / times.iter().sum::<f64>().max(1.0));
    let longest = Duration::from_nanos(status.longest_turn_ns);
    let [cycles, instructions, misses] = [status.cycles, status.instructions, status.cache_misses]
        .map(|count| match count {
            HardwareCount::Counted(count) => count.to_string(),
            HardwareCount::Unavailable => "unavailable".into(),
        });
    format!(
        "core {core}: {cpu}, {poll}, {operations} operations, {read} read, {written} written, {sleeps} sleeps\n  \
         {busy:.1}% busy, {idle:.1}% idle, {sleeping:.1}% asleep; longest turn {longest:.1?}; \
         {completions_per_poll:.1} completions a poll\n  \
         {sends} sends: {signalled_sends} signalled, {inline_sends} inline, {doorbells} doorbells\n  \
         stalls: {credits} for credits, {buffers} for buffers, {send_slots} for send slots, {window} for the window\n  \
         cycles {cycles}, instructions {instructions}, cache misses {misses}\n"
    )
}
