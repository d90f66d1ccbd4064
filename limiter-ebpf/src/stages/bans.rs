//! Enforces the daemon's bans, counts each source's refusals, and reports those that reach a rule's threshold.

use super::Denial;
use crate::{
    abi::{
        bans::{BanIndex, Offence},
        classifier::Step,
        features::Features,
        verdict::RuleId,
    },
    base::{
        time::Nanos,
        verifier::{reloaded, untracked},
    },
    env::Env,
    net::packet::{FlowState, Packet},
};

/// After a report, a source's refusals go uncounted for this long. That is time for the ban to start, and it bounds
/// the reports of a source that is never banned.
const QUIET: u64 = 50 * Nanos::MILLISECOND;

/// About this many of the refusals that earn a ban count against their own flows too. A flow that has a quarter of them
/// is the cause of the ban, and one with a twentieth is taken for that once in thirty times.
const FLOW_SAMPLES: u64 = 16;

/// Finds the strongest ban that covers the packet's source and port.
#[inline(always)]
pub fn run(env: &impl Env, packet: &Packet, port: Step, is_reply: bool) -> Option<Denial> {
    if !env.has(Features::BANS) {
        return None;
    }
    let (index, kind, mut denial) = (&env.settings().bans, packet.source_kind.index(), None);
    for prefix in index.prefixes[kind].iter().take(index.counts[kind] as usize) {
        let key = BanIndex::key(&index.secret, prefix, packet.source);
        let bit = BanIndex::filter_bit(key);
        if env.ban_filter(bit / 64).is_some_and(|word| word >> (bit % 64) & 1 != 0)
            && let Some(ban) = env.ban(key)
            && ban.covers(port.management())
            && (!is_reply || ban.covers_replies())
            && env.coarse_now() < ban.until()
        {
            if !ban.is_spoofable() {
                return Some(Denial::Ban);
            }
            denial = Some(Denial::SpoofableBan);
        }
    }
    denial
}

/// Says whether only the packet's real source could have sent it.
#[inline(always)]
fn is_proven(env: &impl Env, packet: &Packet) -> bool {
    packet.selector.is_tcp()
        && match env.assumed_state(packet).unwrap_or(packet.state) {
            FlowState::NEW => packet.selector.is_tcp_segment() && env.tracker().is_accepted(packet, env.flow_time()),
            state => state != FlowState::INVALID,
        }
}

/// Counts a refusal in a sliding window that holds one fewer than the threshold. Proven ones have a window of their
/// own.
#[inline(always)]
pub fn strike<E: Env>(env: &E, packet: &Packet, id: RuleId) -> Option<()> {
    let is_proven = untracked(is_proven(env, packet).into());
    let rule = env.rule(id)?;
    let (table, window) = (&rule.strikes.table, &rule.strikes.window);
    let key = table.key(
        rule.offender[packet.source_kind.index()].digest(packet.source, &table.secret) ^ table.secret.spread(is_proven),
    );
    let now = env.coarse_now();
    let time = window.score(now).now;
    let slot = table.lookup_or_insert(env, key, time)?;
    let rule = reloaded(rule);
    let (table, window) = (&rule.strikes.table, &rule.strikes.window);
    let is_quiet = slot.was_refused() && now.0 < rule.quiet_until(env, &slot)?.get();
    let is_below = is_quiet || window.take(env, table, &slot, time, 1, window.limit);
    if packet.selector.is_udp() {
        let is_sampled = ((table.secret.hash(slot.state.get()) >> 32) * (window.limit + 1)) >> 32 < FLOW_SAMPLES;
        if !is_below || packet.is_banned != 0 || is_sampled && !is_quiet {
            env.strike_flow(E::reloaded(packet), if is_below { 1 } else { 2 });
        }
    }
    if is_below {
        return None;
    }
    let (rule, packet) = (reloaded(rule), E::reloaded(packet));
    // A report that finds no room leaves the window full, so the next refusal tries again.
    if env.report(&Offence { source: packet.source, family: packet.family, rule: id, is_proven }) {
        rule.quiet_until(env, &slot)?.set(now.0.wrapping_add(QUIET));
        slot.note_refusal();
        slot.state.set(time);
        Some(())
    } else {
        env.rule_counters(id, |counters| counters.unreported += 1)
    }
}
