//! What would happen to a packet: the packet path itself, run over state that nothing else reads.

use limiter_ebpf::{
    abi::{
        policy::ListClass,
        verdict::{RuleId, Verdict},
    },
    env::Subprograms,
    net::{frame::Frame, packet::Packet, parse},
    pipeline::InliningEnv,
    stages::{classify, limits},
};

use super::simulator::HostFrame;
use crate::{config::Limit, types::units::Unit};

/// What would happen to one packet.
pub struct Trial {
    pub verdict: Verdict,
    /// The allowance in each rule that it matches: what its key has left, and what that has when it owes nothing.
    pub allowances: Vec<(RuleId, u64, u64)>,
}

impl Trial {
    /// The IP packet is judged by `spent`, which that changes, and its allowances are read from `untouched`.
    pub fn new<E: InliningEnv>(spent: &E, untouched: &E, bytes: &[u8]) -> Self {
        let mut frame = HostFrame { bytes: &mut bytes.to_vec(), length: bytes.len(), bare: true };
        let mut packet = Packet::blank();
        let is_parsed = parse::any(&frame, &mut packet).is_ok();
        let allowance = |id| {
            let share = untouched.fleet_share(&packet, id, false)?;
            limits::RuleView::new(untouched, id)?.allowance(&packet, share).map(|(left, most)| (id, left, most))
        };
        let allowances = matches(untouched, &frame, packet).filter(|_| is_parsed).filter_map(allowance).collect();
        Self { verdict: spent.judge(&mut frame), allowances }
    }
}

/// Gives the services and rules that a packet matches, in the order in which it meets them.
pub fn matches<'a, E: InliningEnv, F: Frame>(
    env: &'a E,
    frame: &F,
    mut packet: Packet,
) -> impl Iterator<Item = RuleId> + use<'a, E, F> {
    packet.state = env.assumed_state(&packet).unwrap_or(packet.state);
    let port = classify::by_port(env, env.current(), &packet).continue_value();
    let first = port.and_then(|port| {
        classify::by_conditions(env, frame, &mut packet, port, ListClass::UNKNOWN).continue_value()?
    });
    std::iter::successors(first, move |step| step.next(env, &packet)).map_while(|step| step.rule())
}

/// Gives what a limit counts.
pub fn unit(limit: &Limit) -> &'static str {
    match limit.rate.unit {
        Unit::Bytes => "bytes",
        _ if limit.connections => "connections",
        _ => "packets",
    }
}
