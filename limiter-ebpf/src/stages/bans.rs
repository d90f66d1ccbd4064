//! Enforces the daemon's bans, counts each source's refusals, and reports those that reach a rule's threshold.

use super::Denial;
use crate::{
    abi::{
        bans::{BanIndex, Offence},
        classifier::Step,
        features::Features,
        verdict::RuleId,
    },
    base::{time::Nanos, verifier::reloaded},
    env::Env,
    net::packet::Packet,
};

/// After a report, a source's refusals go uncounted for this long. That is time for the ban to start, and it bounds
/// the reports of a source that is never banned.
const QUIET: u64 = 50 * Nanos::MILLISECOND;

/// Finds a ban that covers the packet's source and port.
#[inline(always)]
pub fn run(env: &impl Env, packet: &Packet, port: Step) -> Option<Denial> {
    if !env.has(Features::BANS) {
        return None;
    }
    let (index, kind) = (&env.settings().bans, packet.source_kind.index());
    let banned = index.prefixes[kind].iter().take(index.counts[kind] as usize).any(|prefix| {
        let key = BanIndex::key(&index.secret, prefix, packet.source);
        let bit = BanIndex::filter_bit(key);
        env.ban_filter(bit / 64).is_some_and(|word| word >> (bit % 64) & 1 != 0)
            && env.ban(key).is_some_and(|ban| ban.covers(port.management()) && env.coarse_now() < ban.until())
    });
    banned.then_some(Denial::Ban)
}

/// Counts a refusal in a sliding window that holds one fewer than the threshold.
#[inline(always)]
pub fn strike(env: &impl Env, packet: &Packet, id: RuleId) -> Option<()> {
    let rule = env.rule(id)?;
    let (table, window) = (&rule.strikes.table, &rule.strikes.window);
    let key = table.key(rule.offender[packet.source_kind.index()].digest(packet.source, &table.secret));
    let now = env.coarse_now();
    let time = window.score(now).now;
    let slot = table.lookup_or_insert(env, key, time)?;
    let rule = reloaded(rule);
    let (table, window) = (&rule.strikes.table, &rule.strikes.window);
    let is_quiet = slot.was_refused() && now.0 < rule.quiet_until(env, &slot)?.get();
    if is_quiet || window.take(env, table, &slot, time, 1, window.limit) {
        return None;
    }
    let (rule, packet) = (reloaded(rule), reloaded(packet));
    // A report that finds no room leaves the window full, so the next refusal tries again.
    if env.report(&Offence { source: packet.source, family: packet.family, rule: id }) {
        rule.quiet_until(env, &slot)?.set(now.0.wrapping_add(QUIET));
        slot.note_refusal();
        slot.state.set(time);
        Some(())
    } else {
        env.rule_counters(id, |counters| counters.unreported += 1)
    }
}
