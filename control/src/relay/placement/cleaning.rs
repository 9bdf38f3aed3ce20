//! Deletes the copies that moves have left behind, for the volumes that this relay serves.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use tercet_protocol::VolumeId;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use crate::catalog::{Destination, Unreachable};
use crate::placement::{self, Cleaned};
use crate::relay::{Relay, members};
use crate::support::refusal::{ErrorCode, Refusal};

const AT_ONCE: usize = 4;
const SPACING: Duration = Duration::from_millis(200);
/// The pause after a try that has left the copy. It doubles with each.
const RETRY_FIRST: Duration = Duration::from_millis(250);
const RETRY_LONGEST: Duration = Duration::from_secs(60);

pub(super) async fn run(relay: Rc<Relay>) -> Result<()> {
    let mut retries = BTreeMap::<_, (Instant, Duration)>::new();
    loop {
        let due = relay.placement.cleaning_due.notified();
        match retries.values().map(|&(at, _)| at).min() {
            Some(at) => _ = timeout_at(at, due).await,
            None => due.await,
        }
        let (before, now, mut tries) = (std::mem::take(&mut retries), Instant::now(), Vec::new());
        let mut leftovers = placement::leftovers(&relay.fleet(), &relay.catalog.borrow());
        leftovers.retain(|&(id, _)| relay.is_etcd_connected() && relay.term(id).is_some());
        for (id, place) in leftovers {
            let key = (id, place.host.clone());
            match before.get(&key) {
                Some(&(at, pause)) if at > now => _ = retries.insert(key, (at, pause)),
                last => {
                    let pause = last.map_or(RETRY_FIRST, |(_, it)| RETRY_LONGEST.min(*it * 2));
                    retries.insert(key, (now + pause, pause));
                    tries.push((id, place, pause == RETRY_LONGEST));
                }
            }
        }
        let (relay, unreachable) = (&relay, &Unreachable::default());
        stream::iter(tries)
            .for_each_concurrent(AT_ONCE, async |(id, place, is_overdue)| {
                if !unreachable.borrow().contains(&place.address) {
                    clean(relay, id, &place, is_overdue, unreachable).await;
                }
            })
            .await;
        sleep(SPACING).await;
    }
}

async fn clean(
    relay: &Rc<Relay>,
    id: VolumeId,
    place: &Destination,
    is_overdue: bool,
    unreachable: &Unreachable,
) {
    let Some(term) = relay.term(id) else { return };
    let _changing = term.changing.lock().await;
    let (name, address) = (term.name(), &place.address);
    match placement::clean(relay, id, place, || members::standing(&term)).await {
        Ok(Cleaned::NotNow | Cleaned::Forgotten) => {}
        Ok(Cleaned::Deleted) => {
            info!("{name}: the former member's copy at {address} is deleted");
            term.record_event(Some(address), "copy-deleted", None);
        }
        Ok(Cleaned::Kept(cause)) => {
            warn!("{name}: the former member's copy at {address} is kept, since {cause}");
            term.record_event(Some(address), "copy-kept", Some(cause));
        }
        // A host refuses until the members have stored all that its copy has, which takes a moment.
        Err(error) if Refusal::of(&error).code == ErrorCode::ReplicaRefused && !is_overdue => {}
        Err(error) => {
            if Refusal::of(&error).code == ErrorCode::ReplicaUnreachable {
                unreachable.borrow_mut().push(address.clone());
            }
            term.log().warn(format!("{name}: the old copy at {address} stays: {error:#}"));
        }
    }
}
