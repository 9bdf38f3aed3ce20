//! Gives volumes, images and connections their shares of a core's pool.

use std::cell::{Cell, OnceCell};
use std::sync::Arc;

use anyhow::{Context, Result};
use tercet_engine::CoreHandle;
use tercet_fabric::{EndpointContext, Settings};
use tercet_memory::{Backing, Region, Share, ShareSize, Stock};
use tercet_store::CoreIo;
use tracing::info;

use crate::config::Config;

/// A share, and what it takes to open connections and files that will use it.
pub(crate) struct Allotment {
    pub share: Share,
    pub endpoint_context: EndpointContext,
    pub io: Arc<CoreIo>,
}

struct CorePool {
    stock: Stock,
    endpoint_context: EndpointContext,
    io: Arc<CoreIo>,
}

pub(crate) struct Pools {
    size: ShareSize,
    settings: Settings,
    /// A core gets its pool with its first share.
    cores: Vec<OnceCell<CorePool>>,
    has_mentioned_hugepages: Cell<bool>,
}

impl Pools {
    pub(crate) fn new(config: &Config, core_count: usize) -> Self {
        let Config { relaxed_ordering, traffic_class, .. } = *config;
        Self {
            size: config.share_size(),
            settings: Settings { relaxed_ordering, traffic_class, ..Settings::default() },
            cores: (0..core_count).map(|_| OnceCell::new()).collect(),
            has_mentioned_hugepages: Cell::new(false),
        }
    }

    pub(crate) fn allot(&self, core: &CoreHandle) -> Result<Allotment> {
        let slot = &self.cores[core.settings().number];
        let CorePool { stock, endpoint_context, io } = match slot.get() {
            Some(pool) => pool,
            None => self.make_pool(core).map(|pool| slot.get_or_init(|| pool))?,
        };
        let share = stock.share().context("reserving buffers")?;
        Ok(Allotment {
            endpoint_context: endpoint_context.for_share(&share),
            share,
            io: io.clone(),
        })
    }

    fn make_pool(&self, core: &CoreHandle) -> Result<CorePool> {
        let stock = Stock::new(self.size).context("making a core's pool")?;
        if stock.region().backing() == Backing::Transparent
            && !self.has_mentioned_hugepages.replace(true)
        {
            info!(
                "no reserved hugepages are free, so buffers use transparent ones (see vm.nr_hugepages)"
            );
        }
        let endpoint_context = self.context_of(core, stock.region());
        let io = CoreIo::new(core.poller().waker().clone(), stock.region().clone());
        Ok(CorePool { stock, endpoint_context, io })
    }

    /// Call before the memory is touched or registered, since that places it on the caller's NUMA node.
    pub(crate) fn context_of(&self, core: &CoreHandle, memory: &Arc<Region>) -> EndpointContext {
        // Containers may forbid the call, and a refusal costs only speed.
        _ = core.numa_node().map(|node| memory.prefer_node(node));
        EndpointContext::new(core.poller().clone(), memory.clone(), self.settings)
    }
}
