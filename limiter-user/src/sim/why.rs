//! What would happen to a packet: the packet path itself, run over state that nothing else reads.

use limiter_ebpf::{
    abi::verdict::{RuleId, Verdict},
    env::{Context, Env, Subprograms},
    net::{
        frame::{Frame, Header},
        packet::Packet,
        parse::Unparsed,
    },
    pipeline::{self, HostEnv},
    stages::{classify, limits},
};

use crate::{config::Limit, types::units::Unit};

/// A packet that has no bytes, only a description.
struct Described(Packet);

impl Frame for Described {
    fn linear<T: Header>(&self, _: usize) -> Option<&T> {
        None
    }

    fn has_linear(&self, _: usize) -> bool {
        false
    }

    fn length(&self) -> usize {
        self.0.length as usize
    }

    fn is_bare(&self) -> bool {
        true
    }

    fn write<const N: usize>(&mut self, _: usize, _: &[u8; N]) -> Option<()> {
        None
    }

    fn truncate(&mut self, _: usize) -> Option<()> {
        None
    }
}

impl Context for Described {
    fn parse(&self, packet: &mut Packet) -> Result<(), Unparsed> {
        *packet = self.0;
        Ok(())
    }

    fn reset(&mut self, _: &impl Env, _: &Packet) -> bool {
        true
    }
}

/// What would happen to one packet.
pub struct Trial {
    pub verdict: Verdict,
    /// The allowance in each rule that it matches: what its key has left, and what that has when it owes nothing.
    pub allowances: Vec<(RuleId, u64, u64)>,
}

impl Trial {
    /// The packet is judged by `spent`, which that changes, and its allowances are read from `untouched`.
    pub fn new<E: HostEnv>(spent: &E, untouched: &E, packet: &Packet) -> Self {
        let allowance = |id| {
            let share = untouched.fleet_share(packet, id, false)?;
            limits::RuleView::new(untouched, id)?.allowance(packet, share).map(|(left, most)| (id, left, most))
        };
        let allowances = matches(untouched, packet).filter_map(allowance).collect();
        Self { verdict: pipeline::run(spent, &mut Described(*packet)), allowances }
    }
}

/// Gives the rules that a packet matches, in the order in which it meets them.
pub fn matches<'a>(env: &'a impl Env, packet: &Packet) -> impl Iterator<Item = RuleId> + 'a {
    let (policy, first) =
        (env.current(), |policy| classify::by_address(env, policy, packet, classify::by_port(env, policy, packet)?));
    std::iter::successors(first(policy).continue_value(), |step| step.next(env)).map_while(|step| step.rule())
}

/// Gives what a limit counts.
pub fn unit(limit: &Limit) -> &'static str {
    match limit.rate.unit {
        Unit::Bytes => "bytes",
        _ if limit.connections => "connections",
        _ => "packets",
    }
}
