//! What every component of the daemon works with.

use limiter_ebpf::base::time::Nanos;

use super::{events::Events, interfaces::Bindings, rules::Running};
use crate::{api::status::InterfaceStatus, linux::bpf::Datapath};

pub struct Core<K> {
    pub kernel: K,
    /// The configuration in force, and the interfaces that its names stand for.
    pub running: Running,
    pub bindings: Bindings,
    pub events: Events,
}

impl<K: Datapath> Core<K> {
    /// Reads the kernel's coarse clock, which every deadline runs on.
    pub fn now(&self) -> Nanos {
        self.kernel.now().coarse
    }

    pub fn interfaces(&mut self) -> Vec<InterfaceStatus> {
        self.bindings.status(&self.kernel.attachments())
    }
}
