//! Who has given the command that a task carries out, so that each event of that task names them.

use std::cell::Cell;

tokio::task_local! {
    static AUTHOR: (String, Cell<bool>);
}

/// Also returns whether the work has recorded any event.
pub(crate) async fn on_behalf_of<T>(who: &str, work: impl Future<Output = T>) -> (T, bool) {
    let work = async { (work.await, AUTHOR.with(|(_, has_recorded)| has_recorded.get())) };
    AUTHOR.scope((who.into(), Cell::new(false)), work).await
}

/// For an event that is being recorded now.
pub(super) fn take_author() -> Option<String> {
    let take = |(who, has_recorded): &(String, Cell<bool>)| {
        has_recorded.set(true);
        who.clone()
    };
    AUTHOR.try_with(take).ok()
}
