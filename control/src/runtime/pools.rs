//! Gives volumes and images their shares of a core's pool, and grows that pool as they come.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use tercet_engine::CoreHandle;
use tercet_fabric::{EndpointContext, Settings};
use tercet_memory::{Backing, Region, Segment, Share, ShareSize};
use tercet_store::CoreIo;
use tracing::info;

use crate::config::Config;

/// A share, and what it takes to open connections and files that will use it.
pub(crate) struct Allotment {
    pub share: Share,
    pub endpoint_context: Rc<EndpointContext>,
    pub io: Arc<CoreIo>,
}

#[derive(Default)]
struct CorePool {
    segments: Vec<(Segment, Rc<EndpointContext>)>,
    /// The core's ring registers only the first segment, so that idle images pin no memory.
    io: Option<Arc<CoreIo>>,
}

pub(crate) struct Pools {
    size: ShareSize,
    settings: Settings,
    cores: RefCell<Vec<CorePool>>,
    has_mentioned_hugepages: Cell<bool>,
}

impl Pools {
    pub(crate) fn new(config: &Config, core_count: usize) -> Self {
        let Config { relaxed_ordering, traffic_class, .. } = *config;
        Self {
            size: config.share_size(),
            settings: Settings { relaxed_ordering, traffic_class, ..Settings::default() },
            cores: RefCell::new((0..core_count).map(|_| CorePool::default()).collect()),
            has_mentioned_hugepages: Cell::new(false),
        }
    }

    pub(crate) fn allot(&self, core: &CoreHandle) -> Result<Allotment> {
        let CorePool { segments, io } = &mut self.cores.borrow_mut()[core.settings().number];
        loop {
            let vacancy = |(segment, endpoint_context): &mut (Segment, Rc<EndpointContext>)| {
                Some((segment.take_share()?, endpoint_context.clone()))
            };
            if let Some((share, endpoint_context)) = segments.iter_mut().find_map(vacancy) {
                let new_io = || CoreIo::new(core.poller().waker().clone(), share.region().clone());
                return Ok(Allotment {
                    io: io.get_or_insert_with(new_io).clone(),
                    share,
                    endpoint_context,
                });
            }
            let segment =
                Segment::new(self.size, segments.len()).context("growing a core's pool")?;
            if segment.region().backing() == Backing::Transparent
                && !self.has_mentioned_hugepages.replace(true)
            {
                info!(
                    "no reserved hugepages are free, so buffers use transparent ones (see vm.nr_hugepages)"
                );
            }
            let endpoint_context = Rc::new(self.context_of(core, segment.region()));
            segments.push((segment, endpoint_context));
        }
    }

    /// Call before the memory is touched or registered, since that places it on the caller's NUMA node.
    pub(crate) fn context_of(&self, core: &CoreHandle, memory: &Arc<Region>) -> EndpointContext {
        // Containers may forbid the call, and a refusal costs only speed.
        _ = core.numa_node().map(|node| memory.prefer_node(node));
        EndpointContext::new(core.poller().clone(), memory.clone(), self.settings)
    }
}
