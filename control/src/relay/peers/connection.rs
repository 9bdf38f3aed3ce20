//! The control thread's end of one connection to a replica's process: requests, and their answers.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use tercet_engine::{ChannelId, Command, PeerKey};
use tercet_fabric::{Address, Error};
use tokio::sync::{Semaphore, oneshot};

use crate::config::VolumeName;
use crate::rpc::notes::{self, Question};
use crate::rpc::{ReplicaRequest, with_code};
use crate::runtime::Runtime;
use crate::support::refusal::ErrorCode;
use crate::support::waiting::Waiters;

/// A host takes its requests one at a time, so more under way would only use up their time.
const REQUESTS_MAX: usize = 32;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

type Reply = Result<String, String>;

pub(in crate::relay) struct Connection {
    pub(super) key: PeerKey,
    pub(super) address: Address,
    pub(super) is_encrypted: bool,
    core: usize,
    last_number: Cell<u32>,
    unanswered: RefCell<HashMap<u32, oneshot::Sender<Reply>>>,
    /// Openings have their own, so that a command does not wait behind thousands of them.
    permits: [Semaphore; 2],
    /// Why it has ended.
    ending: OnceCell<String>,
    waiters: Waiters,
}

impl Connection {
    pub(super) fn new(key: PeerKey, address: Address, core: usize, is_encrypted: bool) -> Self {
        let (last_number, unanswered, ending, waiters) = Default::default();
        let permits = [REQUESTS_MAX; 2].map(Semaphore::new);
        Self { key, address, is_encrypted, core, last_number, unanswered, permits, ending, waiters }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.ending.get().is_some()
    }

    pub(super) async fn until_closed(&self) {
        self.waiters.until(|| self.is_closed()).await;
    }

    pub(super) fn note_closed(&self, reason: String) {
        _ = self.ending.set(reason);
        self.unanswered.take();
        self.waiters.announce();
    }

    pub(super) fn take_answer(&self, number: u32, reply: Reply) {
        if let Some(asker) = self.unanswered.borrow_mut().remove(&number) {
            _ = asker.send(reply);
        }
    }

    /// Returns the reply, and the channel that an `Open` has made.
    pub(in crate::relay) async fn ask(
        &self,
        runtime: &Runtime,
        volume: &VolumeName,
        request: ReplicaRequest,
    ) -> Result<(String, ChannelId)> {
        let is_opening = matches!(request, ReplicaRequest::Open { .. });
        let _permit = self.permits[usize::from(is_opening)].acquire().await?;
        // An id comes again only after 2^32 requests, when its channel is long closed or is refused.
        let number = self.last_number.replace(self.last_number.get().wrapping_add(1));
        let note = notes::encode(&Question { number, volume: volume.clone(), request })?;
        let (asker, answered) = oneshot::channel();
        self.unanswered.borrow_mut().retain(|_, asker| !asker.is_closed());
        self.unanswered.borrow_mut().extend((!self.is_closed()).then_some((number, asker)));
        runtime.send(self.core, Command::SendNote { peer: self.key, note }).await;
        match tokio::time::timeout(ANSWER_TIMEOUT, answered).await {
            Ok(Ok(Ok(reply))) => Ok((reply, ChannelId { peer: self.key, number })),
            Ok(Ok(Err(reason))) => {
                Err(with_code(Error::Rejected(reason.replace(char::is_control, " "))))
            }
            Ok(Err(_)) => {
                Err(ErrorCode::ReplicaUnreachable
                    .with(self.ending.get().map_or("", String::as_str)))
            }
            Err(_) => Err(with_code(Error::Timeout("waiting for the reply to a request"))),
        }
    }
}
