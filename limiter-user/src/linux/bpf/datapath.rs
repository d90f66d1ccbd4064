//! What the daemon needs of the kernel, as traits, so that its tests can run it over a fake.

use std::{net::SocketAddr, ops::Deref, os::fd::OwnedFd, rc::Rc, sync::Arc, time::Duration};

use anyhow::Result;
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        dependency::Handshake,
        features::Features,
        gate::Gate,
        policy::Bank,
        sample::SampleRequest,
        state::GlobalState,
    },
    algorithms::tracker::Tracker,
    base::{
        time::{Moment, Nanos},
        word::CacheLine,
    },
    net::tunnel::Peers,
};

use crate::{
    compile::{Compiled, Target, Words},
    linux::host::{Interface, Mode},
    sim::{example::Example, why::Trial},
    state::{layout::Layout, totals::Totals},
};

/// The state of every rule.
pub type StateMemory = Rc<dyn Deref<Target = [CacheLine]>>;
/// The gate of each breaker. They belong to one daemon: the next starts with all closed.
pub type Gates = Arc<dyn Deref<Target = [Gate]> + Send + Sync>;

/// An interface that runs the program.
#[derive(Clone, Debug)]
pub struct Attachment {
    pub index: u32,
    pub mode: Mode,
    /// The reason for which it fell back to generic or tc mode.
    pub note: Option<String>,
}

/// A policy that the kernel has accepted, and that no packet meets yet. To drop it undoes that.
pub trait Staged {
    fn compiled(&self) -> &Compiled;
    fn memory(&self) -> Result<StateMemory>;
}

/// Puts a policy in force.
pub trait PolicyLoader {
    /// A bulk list in the kernel's memory.
    type List: Send + 'static;
    type Staged: Staged;

    /// Gives the work of filling a bulk list. A large one is slow to fill, so any thread may do it.
    fn list_filler(&self) -> impl FnOnce(&Words) -> Result<Self::List> + Send + 'static;
    /// Readies the policy that `compile` makes to follow a layout, in a bank. `list` replaces the bulk list.
    fn prepare(
        &mut self,
        compile: impl Fn(&Layout, Bank) -> Result<Compiled>,
        list: Option<Self::List>,
    ) -> Result<Self::Staged>;
    /// Puts a policy in force on just these interfaces. After a failure the old one still is.
    fn commit(&mut self, staged: Self::Staged, interfaces: &[Interface], mode: Option<Mode>) -> Result<()>;
    /// Has a faster program for the policy in force made in the background.
    fn specialise(&self) {}
    /// Has that done again, if it would serve the rules with these numbers better. The busiest comes first.
    fn favour(&mut self, _busy: Vec<u32>) {}
    fn is_specialised(&self) -> bool {
        false
    }
}

pub trait BanTable {
    fn ban(&mut self, key: u64, ban: Ban) -> Result<()>;
    fn unban(&mut self, key: u64);
    fn next_offence(&mut self) -> Option<Offence>;
}

/// The traffic-control hooks, which follow flows and guard this host's calls to its dependencies.
pub trait CallHooks {
    /// Has the hooks on just these interfaces.
    fn hook(&mut self, interfaces: &[Interface], tunnel_peers: Peers) -> Result<()>;
    /// Puts back the hooks and queues that someone has removed or overtaken, and names the hooks' interfaces.
    fn restore_hooks(&mut self) -> Result<Vec<String>>;
    /// Has the hooks watch just these addresses, each with its gate and the time at which a handshake is slow.
    fn set_callees(&mut self, all: impl Iterator<Item = (SocketAddr, u32, Duration)>) -> Result<()>;
    /// Takes out the handshakes that have waited as long as `limit` gives their gate.
    fn unanswered(&mut self, limit: impl Fn(u32) -> Duration) -> Vec<Handshake>;
}

pub trait Sampler {
    /// Has a program that samples do so until a time on the coarse clock, so that it stops if the daemon dies.
    fn request_samples(&self, request: SampleRequest, until: Nanos) -> Result<()>;
    /// Gives the records that are waiting, end to end: each a [`limiter_ebpf::abi::sample::Sample`] and its bytes.
    fn take_samples(&self) -> Vec<u8>;
}

pub trait Datapath: PolicyLoader + BanTable + CallHooks + Sampler + 'static {
    /// Describes this machine to the compiler.
    fn target(&self, interfaces: &[Interface]) -> Target;
    fn now(&self) -> Moment;

    /// Says whether the policy in force has a feature.
    fn has(&self, feature: Features) -> bool;
    fn layout(&self) -> &Layout;
    fn memory(&self) -> Result<StateMemory>;
    /// Says whether the state of the policy before is still in memory. The next change frees it.
    fn holds_old_state(&self) -> bool;
    fn shared(&self) -> &GlobalState;
    fn gates(&self) -> Gates;
    fn tracker(&self) -> &Tracker;
    fn totals(&self) -> Result<Totals>;
    /// Gives the links whose interfaces still exist.
    fn attachments(&mut self) -> Vec<Attachment>;
    /// Tries each packet against the live state, which stays as it is.
    fn try_packets(&self, packets: &[Example]) -> Result<Vec<Trial>>;

    /// Gives descriptors that are readable while there are offences, and while there are messages for the log.
    fn signals(&self) -> Result<[OwnedFd; 2]>;
    fn flush_log(&mut self);
}
