//! `tercet status`, for people.

use tercet_control::config::Size;
use tercet_control::status::{CoreStatus, ImageStatus, ReplicaStatus, Status, VolumeStatus};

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
    format!("volume {name}: {state}, {size}, epoch {epoch}, core {core}\n{replicas}")
}

fn replica(replica: &ReplicaStatus) -> String {
    let reason = replica.reason.as_ref().map_or_else(String::new, |reason| format!(" ({reason})"));
    format!("  {:<9} {}{reason}\n", word(serde_json::to_value(replica.state)), replica.address)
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
