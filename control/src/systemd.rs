//! What systemd is told.

use std::rc::Rc;

use crate::node::Node;

/// From before the devices are prepared until the process ends.
pub(crate) async fn report(_node: Rc<Node>) {}
