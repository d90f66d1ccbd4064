//! Shares out each limit among the hosts that claim it.
//!
//! A host's share may fall at once, but it grows only into what the others have reported giving up. A silent host
//! may be dead or may be cut off and still limiting, so its fallback is kept for it.

use std::{collections::BTreeMap, time::Duration};

use limiter_ebpf::algorithms::share::Share;
use serde::{Deserialize, Serialize};

use super::{
    StoreTime,
    lease::{Claim, FORGOTTEN, Grant, Lease, Membership, Report, SILENT, Subject, parts},
};

/// What is spread evenly whatever the demand, so that no host is shut: a 64th.
const FLOOR: usize = 64;
/// A host is given a 32nd more than it was offered.
const HEADROOM: usize = 32;
/// The most that one round adds to a plan's age.
const LONGEST_STEP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub time: StoreTime,
    /// The time for which rounds have run. An outage of the store, or a jump of its clock, makes no host silent.
    pub age: Duration,
    /// The number of hosts before the store lost its data, and how many of those are back.
    pub expected: u16,
    pub returned: u16,
    /// Tokens that one host has freed and no other has taken yet.
    pub pools: Vec<Pool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool(Subject, #[serde(with = "parts")] Share);

/// A host's latest report, and the latest answer to any.
#[derive(Clone, Debug)]
pub struct MemberState {
    pub report: Report,
    pub grant: Option<Grant>,
}

impl MemberState {
    pub fn answer(&self) -> Option<&Grant> {
        self.grant.as_ref().filter(|grant| grant.number == self.report.number)
    }

    pub fn is_silent(&self, now: StoreTime) -> bool {
        now.since(self.report.time) > SILENT
    }

    fn unheard(&self, plan: &Plan) -> Duration {
        self.answer().map_or(Duration::ZERO, |grant| plan.age.saturating_sub(grant.age))
    }
}

/// All that the store holds about shares.
#[derive(Clone, Debug, Default)]
pub struct FleetState {
    pub epoch: u64,
    pub plan: Plan,
    /// The members, by the id of the host.
    pub members: BTreeMap<String, MemberState>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Presence {
    Live,
    /// Silent, and its lease may still run.
    Quiet,
    Lapsed,
}

/// One host's claim to one subject.
struct Claimant<'a> {
    claim: &'a Claim,
    presence: Presence,
    /// The most that it may be using, and falling back to.
    leased: Share,
    fallback: Share,
    /// This is where its answer goes, if it awaits one.
    answer: Option<&'a mut Lease>,
}

impl FleetState {
    /// Gives the hosts that are still awaited after a loss of data.
    pub fn missing(&self) -> usize {
        if self.plan.age < FORGOTTEN { self.plan.expected.saturating_sub(self.plan.returned).into() } else { 0 }
    }

    /// Answers every report that awaits it.
    pub fn settle(&mut self, now: StoreTime) {
        let plan = &mut self.plan;
        // The store may have evicted the plan alone, and with it the count of the hosts that are back.
        let is_new = plan.time == StoreTime::default();
        plan.age = plan.age.saturating_add(now.since(std::mem::replace(&mut plan.time, now)).min(LONGEST_STEP));
        self.members.retain(|_, member| member.unheard(plan) < FORGOTTEN);
        let newcomers = self.members.values().filter(|member| is_new || member.grant.is_none());
        let memberships = newcomers.filter_map(|member| member.report.membership);
        for before in memberships.filter(|before| is_new || before.epoch != self.epoch) {
            (plan.expected, plan.returned) = (plan.expected.max(before.hosts), plan.returned.saturating_add(1));
        }

        let (missing, age) = (self.missing(), self.plan.age);
        let hosts = self.members.len() + missing;
        let vacant = Share::of_fraction(missing as f64 / f64::from(self.plan.expected.max(1)));
        let silent = self.members.values().filter(|member| member.is_silent(now));
        let kept = silent
            .clone()
            .map(|member| member.grant.as_ref().map_or(Share::WHOLE / hosts, |last| last.membership.part));
        let live = self.members.len() - silent.count();
        let part = room(kept.sum::<Share>() + vacant, live, hosts) / live;
        let membership = Membership { epoch: self.epoch, hosts: hosts.try_into().unwrap_or(u16::MAX), part };

        let mut subjects: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for member in self.members.values_mut() {
            let presence = match (member.is_silent(now), member.unheard(&self.plan) > SILENT) {
                (false, false) => Presence::Live,
                (true, false) => Presence::Quiet,
                (_, true) => Presence::Lapsed,
            };
            let awaits = member.answer().is_none_or(|grant| grant.leases.len() != member.report.claims.len());
            let MemberState { report, grant } = member;
            if awaits {
                let leases = vec![Lease::default(); report.claims.len()];
                *grant = Some(Grant { number: report.number, age, membership, leases });
            }
            for (claim, lease) in report.claims.iter().zip(grant.iter_mut().flat_map(|grant| &mut grant.leases)) {
                let (leased, mut fallback) = (claim.held.max(lease.share), claim.fallback.max(lease.fallback));
                // Else a source that moves from a dead host to another would find its whole limit kept there.
                if matches!(claim.subject, Subject::Key(_)) {
                    fallback = fallback.min(Share::WHOLE / hosts);
                }
                let claimant = Claimant { claim, presence, leased, fallback, answer: awaits.then_some(lease) };
                subjects.entry(&claim.subject).or_default().push(claimant);
            }
        }

        let mut pools: BTreeMap<_, _> = self.plan.pools.drain(..).map(|Pool(subject, pool)| (subject, pool)).collect();
        // Until their leases have ended, the missing hosts may hold anything.
        let frozen = missing > 0 && age < SILENT + LONGEST_STEP;
        for (subject, claimants) in subjects {
            let absent = if matches!(subject, Subject::Total(_)) { (missing, vacant) } else { (0, Share::NONE) };
            let pool = divide(claimants, absent, frozen, pools.remove(subject).unwrap_or_default());
            self.plan.pools.extend((pool != Share::NONE).then(|| Pool(subject.clone(), pool)));
        }
    }

    /// Frees what is kept for silent hosts: for those named, or with no names for all. Gives how many there were.
    pub fn forget(&mut self, names: &[String], now: StoreTime) -> usize {
        let before = self.members.len() + self.missing();
        let named =
            |member: &MemberState| names.is_empty() || names.iter().any(|name| name == member.report.host.as_str());
        self.members.retain(|_, member| !(member.is_silent(now) && named(member)));
        if names.is_empty() {
            self.plan.returned = self.plan.returned.max(self.plan.expected);
        }
        before - self.members.len() - self.missing()
    }
}

/// Gives what `live` hosts may share when this much is `kept` for the rest. Each has half an even part whatever is
/// kept, or hosts that replace dead ones would be shut.
fn room(kept: Share, live: usize, hosts: usize) -> Share {
    (Share::WHOLE - kept).max(Share::of_fraction(live as f64 / (2 * hosts.max(1)) as f64))
}

/// Answers the claims to one subject, and gives the tokens that are left in its pool.
fn divide(claimants: Vec<Claimant>, (missing, vacant): (usize, Share), frozen: bool, mut pool: Share) -> Share {
    let hosts = claimants.len() + missing;
    let (live, silent): (Vec<_>, Vec<_>) =
        claimants.into_iter().partition(|claimant| claimant.presence == Presence::Live);
    let long_term_room =
        room(silent.iter().map(|claimant| claimant.fallback).sum::<Share>() + vacant, live.len(), hosts);
    let quiet = silent.iter().filter(|claimant| claimant.presence == Presence::Quiet);
    let room = long_term_room - quiet.map(|claimant| claimant.leased - claimant.fallback).sum();
    let fallback = long_term_room / live.len();

    let targets = level(room, &live.iter().map(|claimant| claimant.claim.demand).collect::<Vec<_>>());
    let mut free = if frozen { Share::NONE } else { room - live.iter().map(|claimant| claimant.leased).sum() };
    pool = pool + live.iter().filter(|claimant| claimant.answer.is_some()).map(|claimant| claimant.claim.freed).sum();
    for (Claimant { claim, answer, .. }, target) in live.into_iter().zip(targets) {
        let Some(answer) = answer else { continue };
        let share = target.min(claim.held + free);
        let tokens = pool.min(share - claim.held);
        (free, pool) = (free - (share - claim.held), pool - tokens);
        *answer = Lease { share, fallback, tokens };
    }
    // A report that has grown stale on its way is answered with what the host would have anyway.
    for Claimant { claim, answer, fallback, .. } in silent {
        answer.into_iter().for_each(|answer| *answer = Lease { share: claim.held.min(fallback), fallback, ..*answer });
    }
    pool.min(free)
}

/// Gives the light hosts their demand and levels the heavy ones. What nobody needs is spread evenly.
fn level(room: Share, demands: &[Share]) -> Vec<Share> {
    let floor = room / FLOOR / demands.len();
    let mut order: Vec<_> = (0..demands.len()).collect();
    order.sort_by_key(|&index| demands[index]);
    let (mut targets, mut left) = (vec![Share::NONE; demands.len()], room);
    for (served, index) in order.into_iter().enumerate() {
        let want = floor.max(demands[index] + demands[index] / HEADROOM);
        targets[index] = want.min(left / (demands.len() - served));
        left = left - targets[index];
    }
    targets.into_iter().map(|target| target + left / demands.len()).collect()
}
