//! A queue pair's way to a core.

use std::rc::Rc;

use anyhow::{Context, Result};
use tercet_fabric::capsules::Request;
use tercet_frontend::nvme::rdma::{Greeting, Refusal};
use tercet_frontend::nvme::{Arrival, TransportKind};

use super::listener::path_of;
use super::state::{CONNECT_TIMEOUT, Path, Queue};
use crate::node::Node;

pub(super) fn take(node: &Rc<Node>, request: Request, number: u16) {
    let path =
        request.addresses().and_then(|ends| path_of(node, ends, TransportKind::Rdma, number));
    let Some(path) = path else { return request.reject(&[]) };
    let turn_away = move |node: &Node, cause: String| {
        node.throttle.warn(format!("turned away the NVMe host {}: {cause}", path.host));
    };
    match admit(node, &request, path) {
        Ok((greeting, queue)) => {
            let for_task = node.clone();
            node.spawn(async move {
                let welcomed = welcome(&for_task, request, greeting, queue).await;
                welcomed.unwrap_or_else(|error| turn_away(&for_task, format!("{error:#}")));
                Ok(())
            });
        }
        Err(refusal) => {
            request.reject(&refusal.reply());
            turn_away(node, refusal.to_string());
        }
    }
}

/// It needs its core's completion queue before Connect can say which volume it is for.
fn admit(node: &Node, request: &Request, path: Path) -> Result<(Greeting, Queue), Refusal> {
    let greeting = Greeting::parse(request.private_data())?;
    let core = if greeting.queue_number == 0 {
        0
    } else {
        let state = node.nvme.state.borrow();
        state.likely_core(path, Some(greeting.controller)).ok_or(Refusal::QueueNumber)?
    };
    let place = node.nvme.places.clone().try_acquire_owned().map_err(|_| Refusal::NoResources)?;
    Ok((greeting, Queue { depth_max: greeting.depth, ..Queue::new(core, path, place) }))
}

async fn welcome(node: &Node, request: Request, greeting: Greeting, queue: Queue) -> Result<()> {
    let reply = greeting.reply();
    let accepted = request.accept(node.nvme.lobby(queue.core), greeting.depth, &reply);
    let accepted = tokio::time::timeout(CONNECT_TIMEOUT, accepted).await;
    let connection = accepted.context("it did not connect in time")??;
    let queue = Queue { card: Some(connection.card()), ..queue };
    node.nvme.hand_over(node, queue, Arrival::Rdma(Box::new(connection)));
    Ok(())
}
