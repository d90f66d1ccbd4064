//! What would happen to a packet: the packet path itself, run over state that nothing else reads.

use std::net::IpAddr;

use limiter_ebpf::{
    Env,
    abi::{
        counters::{Reason, RuleId},
        policy::Policy,
    },
    algorithms::meter::Demand,
    net::{
        frame::{Frame, Header},
        packet::Packet,
    },
    pipeline::{self, Verdict},
};
use serde::{Deserialize, Serialize};

use crate::config::{Limit, units::Unit};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub source: IpAddr,
    /// As in a rule's `match`. With none, a packet is tried for each kind of traffic that the rules name.
    pub traffic: Option<String>,
    pub destination: Option<IpAddr>,
    /// Of the IP packet.
    pub length: u16,
    /// A TCP packet belongs to an open connection, and so is no SYN.
    pub established: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Answer {
    pub source: IpAddr,
    /// `drop` if any of the packets would be dropped, else `pass`.
    pub verdict: String,
    pub packets: Vec<Fate>,
    /// Kinds of traffic that the rules name and that were left out.
    pub untried: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub traffic: String,
    pub destination: IpAddr,
    /// `pass` or `drop`.
    pub verdict: String,
    /// As in `status`.
    pub reason: String,
    /// The rule that refuses it.
    pub rule: Option<String>,
    /// In words: the list, ban or rule that decides.
    pub because: String,
    pub rules: Vec<Allowance>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Allowance {
    pub name: String,
    pub limit: String,
    pub action: String,
    /// What could be sent at once, now and after a long rest.
    pub left: u64,
    pub of: u64,
    /// `packets`, `connections` or `bytes`.
    pub unit: String,
}

/// A packet that has no bytes, only a description.
struct Imagined(Packet);

impl Frame for Imagined {
    fn linear<T: Header>(&self, _: usize) -> Option<&T> {
        None
    }

    fn shows(&self, _: usize) -> bool {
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

    fn parse(&self, packet: &mut Packet) -> Result<(), Reason> {
        *packet = self.0;
        Ok(())
    }

    fn answer(&mut self, _: &impl Env) -> bool {
        true
    }
}

pub fn judge(env: &impl Env, packet: Packet) -> Verdict {
    pipeline::judge(env, &mut Imagined(packet))
}

/// The rules that a packet matches, in the order in which it meets them.
pub fn matches<'a>(env: &'a impl Env, packet: &Packet) -> impl Iterator<Item = RuleId> + 'a {
    let first = Policy::current(env).and_then(|policy| policy.first_step(env, packet)?.narrow(env, policy, packet));
    std::iter::successors(first, |step| step.next(env)).map_while(|step| step.rule())
}

/// What the packet's key has left of a rule, and what it has when it owes nothing.
pub fn allowance(env: &impl Env, id: RuleId, packet: &Packet) -> Option<(u64, u64)> {
    let rule = env.rule(id)?;
    let (meter, now) = (&rule.meter, rule.clock.read(env));
    let (score, share) = (meter.score(env, now), rule.warmed(env, env.share(packet, id, false), now, 0));
    let slot = meter.table.find(env, rule.key(env, packet), || score)?;
    if meter.window.cell == 0 {
        let (bucket, cost) = (&meter.bucket, Demand { amount: 1, share }.cost(&meter.bucket).max(1));
        let left = |debt| (bucket.capacity.saturating_sub(debt) / cost).max((debt == 0).into());
        return Some((left(bucket.debt(slot.state.get(), score.now)), left(0)));
    }
    // To take nothing moves the window on to the present.
    meter.take(env, &slot, score.now, Demand { amount: 0, share });
    let limit = share.fewer(meter.window.limit).max(1);
    Some((limit.saturating_sub(score.rank(0, slot.state.get())), limit))
}

/// What a limit counts.
pub fn unit(limit: &Limit) -> &'static str {
    match limit.rate.unit {
        Unit::Bytes => "bytes",
        _ if limit.connections => "connections",
        _ => "packets",
    }
}
