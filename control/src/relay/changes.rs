//! The volumes that have changed since a task last looked, so that it need not look at them all.

use std::cell::RefCell;
use std::collections::BTreeSet;

use tercet_protocol::VolumeId;
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Changes {
    ids: RefCell<BTreeSet<VolumeId>>,
    signal: Notify,
}

impl Changes {
    pub(super) fn note(&self, id: VolumeId) {
        self.ids.borrow_mut().insert(id);
        self.wake();
    }

    pub(super) fn wake(&self) {
        self.signal.notify_one();
    }

    /// Ends once there has been a change or a waking since it last ended.
    pub(super) async fn next(&self) {
        self.signal.notified().await;
    }

    pub(super) fn take(&self) -> BTreeSet<VolumeId> {
        self.ids.take()
    }
}
