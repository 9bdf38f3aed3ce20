//! Lets tasks wait for a condition on state that only the control thread changes.

use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct Waiters(watch::Sender<()>);

impl Waiters {
    pub(crate) fn announce(&self) {
        self.0.send_replace(());
    }

    pub(crate) async fn until(&self, mut holds: impl FnMut() -> bool) {
        self.0.subscribe().wait_for(|()| holds()).await.expect("the sender is ours");
    }
}
