//! `tercet status`, for people.

use tercet_control::config::Size;
use tercet_control::status::{
    CoreStatus, ImageStatus, RepairStatus, ReplicaStatus, Status, VolumeStatus,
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
    let details = [replica.reason.clone(), replica.repair.as_ref().map(repair), lag];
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
    let CoreStatus { core, poll, operations, sleeps, .. } = status;
    let cpu = status.cpu.map_or_else(|| "any CPU".into(), |cpu| format!("CPU {cpu}"));
    let (read, written) = (Size(status.bytes_read), Size(status.bytes_written));
    format!(
        "core {core}: {cpu}, {poll}, {operations} operations, {read} read, {written} written, {sleeps} sleeps\n"
    )
}
