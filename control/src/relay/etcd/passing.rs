//! Passes a command to the relay that has its volume, and brings back the answer. Both go through
//! etcd, under the lease of the relay that was asked, so relays need no way to each other.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use serde_json::Value as Json;
use tercet_protocol::RunId;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Etcd;
use crate::admin::Line;
use crate::config::VolumeName;
use crate::election::{Key, Lease, PassedCommand, Transaction, Value};
use crate::relay::Relay;
use crate::runtime::Caller;
use crate::support::random_id;
use crate::support::refusal::{Refusal, refusal};

const PROGRESS_EVERY: Duration = Duration::from_millis(500);
/// How many commands a relay remembers having begun, so that a restored etcd cannot repeat one.
const REMEMBERED_MAX: usize = 4096;

impl Relay {
    /// The other relay that has this volume.
    pub(crate) fn other_owner(&self, label: &VolumeName) -> Option<RunId> {
        let (etcd, id) = (self.etcd.as_ref()?, self.find(label).ok()?.id);
        etcd.snapshot
            .borrow()
            .owner(id)
            .map(|owner| owner.relay)
            .filter(|&owner| owner != etcd.run && self.open_term(label).is_err())
    }

    pub(crate) async fn pass_on(&self, to: RunId, request: Json, caller: &Caller) -> Result<Json> {
        let Some(etcd) = &self.etcd else { unreachable!("only etcd names another owner") };
        let (id, lease, name) =
            (RunId(random_id()?), etcd.connection()?.lease, etcd.snapshot.borrow().name_of(to));
        let by = format!(
            "{}, through the relay {}",
            caller.who(),
            etcd.snapshot.borrow().name_of(etcd.run)
        );
        let command = Value::Command(PassedCommand { from: etcd.run, to, request, by });
        let sent =
            etcd.snapshot.borrow().write(Key::Command(id), Some(command), Lease::OfRelay(lease));
        etcd.commit(self, Some(sent)).await?;
        let mut outcome = None;
        let awaited = || {
            let snapshot = etcd.snapshot.borrow();
            let is_open = etcd.is_connected()
                && snapshot.relay(to).is_some()
                && snapshot.revision_of(&Key::Command(id)) > 0;
            match snapshot.answer(id).and_then(|line| serde_json::from_value(line.clone()).ok()) {
                Some(Line::Ok(answer)) => outcome = Some(Ok(answer)),
                Some(Line::Err(refusal)) => outcome = Some(Err(anyhow::Error::new(refusal))),
                Some(Line::Progress(text)) if is_open => return Some(text),
                None if is_open => return Some(format!("waiting for the relay {name}")),
                _ => {}
            }
            None
        };
        let waited = caller.wait(&self.runtime, awaited).await;
        let writes = [Key::Command(id), Key::Answer(id)].map(|key| (key, None, Lease::None)).into();
        if let Ok(connection) = etcd.connection() {
            _ = connection.commit(Transaction { writes, ..Transaction::default() }).await;
        }
        waited?;
        outcome.unwrap_or_else(|| Err(refusal!(Interrupted, "the relay {name} or etcd went away before the answer came; a change that had begun goes on")))
    }

    /// Has `carry_out` answer each command that another relay passes to this one.
    pub(crate) async fn take_passed_commands(
        self: Rc<Self>,
        carry_out: impl AsyncFn(Json, &Caller) -> Result<Json> + Clone + 'static,
    ) -> Result<()> {
        let Some(etcd) = &self.etcd else { return Ok(()) };
        let mut begun = VecDeque::new();
        loop {
            let mut next = None;
            let find = || {
                let snapshot = etcd.snapshot.borrow();
                let mut own = snapshot
                    .commands()
                    .filter(|(id, command)| command.to == etcd.run && !begun.contains(id));
                next = own.next().map(|(id, command)| (id, command.clone()));
                next.is_some()
            };
            self.runtime.until(find).await;
            let Some((id, PassedCommand { from, request, by, .. })) = next else { continue };
            begun.truncate(REMEMBERED_MAX - 1);
            begun.push_front(id);
            let (relay, carry_out) = (self.clone(), carry_out.clone());
            // Like any command, it is not cut short when the process stops.
            tokio::task::spawn_local(async move {
                let (Some(etcd), caller, done) = (&relay.etcd, Caller::new(by), Notify::new())
                else {
                    return;
                };
                let work = async {
                    let answer = carry_out(request, &caller).await;
                    done.notify_one();
                    answer
                };
                let tell = async {
                    while timeout(PROGRESS_EVERY, done.notified()).await.is_err()
                        && !caller.is_gone()
                    {
                        if answer(etcd, id, from, &Line::Progress(caller.progress()))
                            .await
                            .is_ok_and(|is_wanted| !is_wanted)
                        {
                            caller.note_gone();
                        }
                        relay.runtime.announce_change();
                    }
                };
                let line = tokio::join!(work, tell)
                    .0
                    .map_or_else(|error| Line::Err(Refusal::of(&error)), Line::Ok);
                while answer(etcd, id, from, &line).await.is_err() && etcd.is_connected() {
                    sleep(PROGRESS_EVERY).await;
                }
            });
        }
    }
}

/// Returns whether anybody still waits for the command.
async fn answer(etcd: &Etcd, id: RunId, from: RunId, line: &Line<Json>) -> Result<bool> {
    let (connection, revision) =
        (etcd.connection()?, etcd.snapshot.borrow().revision_of(&Key::Command(id)));
    let lease = etcd.snapshot.borrow().relay(from).map(|relay| relay.lease);
    let Some(lease) = lease.filter(|_| revision > 0) else { return Ok(false) };
    let writes = vec![(
        Key::Answer(id),
        Some(Value::Answer(serde_json::to_value(line)?)),
        Lease::OfRelay(lease),
    )];
    let transaction = Transaction { unchanged: vec![(Key::Command(id), revision)], writes };
    Ok(connection.commit(transaction).await?.is_some())
}
