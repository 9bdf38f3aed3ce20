//! A queue pair's way to a core.

use std::rc::Rc;

use anyhow::{Context, Result};
use tercet_fabric::capsules::Request;
use tercet_frontend::nvme::rdma::{Greeting, Refusal};
use tercet_frontend::nvme::{Arrival, TransportKind};

use super::Target;
use super::listener::path_of;
use super::state::{CONNECT_TIMEOUT, Path, Queue};
use crate::support::accept::Place;

pub(super) fn take(target: &Rc<Target>, request: Request, place: Place) {
    let path =
        request.addresses().and_then(|ends| path_of(&target.relay, ends, TransportKind::Rdma));
    let Some(path) = path else { return request.reject(&[]) };
    let place = target.state.borrow_mut().place_for(path, place);
    let turn_away = move |target: &Target, cause: String| {
        target.relay.runtime.log.warn(format!("turned away the NVMe host {}: {cause}", path.host));
    };
    match admit(target, &request, path, place.clone()) {
        Ok((greeting, queue)) => {
            let for_task = target.clone();
            target.relay.runtime.spawn(async move {
                let welcomed = place.hold(welcome(&for_task, request, greeting, queue)).await;
                let welcomed = welcomed.unwrap_or_else(|revoked| Err(revoked.into()));
                welcomed.unwrap_or_else(|error| turn_away(&for_task, format!("{error:#}")));
                Ok(())
            });
        }
        Err(refusal) => {
            request.reject(&refusal.reply());
            turn_away(target, refusal.to_string());
        }
    }
}

/// Picks a new queue's core, whose completion queue it needs before Connect can name its volume.
fn admit(
    target: &Target,
    request: &Request,
    path: Path,
    place: Place,
) -> Result<(Greeting, Queue), Refusal> {
    let greeting = Greeting::parse(request.private_data())?;
    let core = if greeting.queue_number == 0 {
        0
    } else {
        let mut state = target.state.borrow_mut();
        state.likely_core(path, Some(greeting.controller)).ok_or(Refusal::QueueNumber)?
    };
    Ok((greeting, Queue { depth_max: greeting.depth, ..Queue::new(core, path, place) }))
}

async fn welcome(
    target: &Target,
    request: Request,
    greeting: Greeting,
    queue: Queue,
) -> Result<()> {
    let reply = greeting.reply();
    let accepted = request.accept(target.context_of(queue.core), greeting.depth, &reply);
    let accepted = tokio::time::timeout(CONNECT_TIMEOUT, accepted).await;
    let connection = accepted.context("it did not connect in time")??;
    let queue = Queue { card: Some(connection.card()), ..queue };
    target.hand_over(queue, Arrival::Rdma(Box::new(connection)));
    Ok(())
}
