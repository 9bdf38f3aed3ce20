//! Gives each event of a core to the part of the process that it concerns.

use std::cell::Cell;
use std::rc::Rc;

use tercet_engine::Event;
use tercet_fabric::Readiness;
use tercet_protocol::Notice;
use tokio::task::JoinSet;

use crate::observe::Parts;

/// `stop_answers` counts the cores that have answered a command to stop.
pub(super) async fn follow(
    parts: Parts,
    core: usize,
    signal: Readiness,
    stop_answers: Rc<Cell<usize>>,
) {
    let mut disposals = JoinSet::new();
    while signal.changed().await.is_ok() {
        while let Some(event) = parts.runtime.cores[core].poll_event() {
            // A core with thousands of volumes can keep its queue from emptying for long.
            tokio::task::coop::consume_budget().await;
            if let Event::RelayNotice { relay, notice: Notice::Reserved(change) } = &event {
                parts.nvme.on_reservation_change(*relay, change);
            }
            match event {
                Event::RelayChanged { relay, .. }
                | Event::LinkClosed { relay, .. }
                | Event::RelayNotice { relay, .. }
                | Event::ClientClosed { relay, .. }
                | Event::DrainIncomplete { relay, .. }
                | Event::CommandDone { relay, .. }
                | Event::RelayRemoved(relay) => parts.relay.on_event(relay, event),
                Event::ReplicaNotice { replica, .. }
                | Event::DiskFault { replica, .. }
                | Event::ReplicaSlowToStop { replica }
                | Event::ReplicaFailedToStop { replica, .. }
                | Event::ReplicaRemoved(replica) => parts.replicas.on_event(replica, event),
                Event::PeerNote { peer, .. }
                | Event::PeerLiveness { peer, .. }
                | Event::PeerClosed { peer, .. } => match parts.replicas.has_connection(peer) {
                    true => parts.replicas.on_peer_event(peer, event),
                    false => parts.relay.on_peer_event(peer, event),
                },
                Event::CoreWasAbsent => parts.replicas.note_absent_core(),
                Event::Nvme(queue, report) => parts.nvme.on_report(queue, report),
                Event::Dispose(resources) => {
                    while disposals.try_join_next().is_some() {}
                    disposals.spawn_blocking(|| drop(resources));
                }
                Event::RelaysStopped | Event::Stopped => {
                    // A core that ends before its queue pairs are destroyed must leak their buffers.
                    while disposals.join_next().await.is_some() {}
                    stop_answers.update(|count| count + 1);
                    parts.runtime.announce_change();
                }
            }
        }
    }
}
