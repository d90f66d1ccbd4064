//! The optional parts of the packet path.
//!
//! The compiler notes which of them each rule needs, and which the policy does. Code asks for a feature before it uses
//! it, so one that is off is removed: by the specialiser, or by the verifier.

use bytemuck::{Pod, Zeroable};

#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Features(u32);

bitflags::bitflags! {
    impl Features: u32 {
        /// A rule runs on the fine clock.
        const FINE_CLOCK = 1;
        /// A rule's key has the destination or a port.
        const WIDE_KEY = 1 << 1;
        /// A rule has no key.
        const TOTAL = 1 << 2;
        /// A rule is a window, not a bucket.
        const WINDOW = 1 << 3;
        const WARMUP = 1 << 4;
        /// A rule chooses which packets to drop when it is full.
        const SHEDDING = 1 << 5;
        /// It chooses by what it knows of each source, not at random.
        const FAIRNESS = 1 << 6;
        /// Each CPU takes tokens from a total in advance.
        const PREFETCH = 1 << 7;
        /// Other hosts share a rule's limit.
        const FLEET = 1 << 8;
        /// A rule counts what it would refuse, and passes it.
        const OBSERVE = 1 << 9;
        /// A rule or a service answers with a TCP reset.
        const RESET = 1 << 10;
        /// A rule counts each source's refusals towards a ban.
        const STRIKES = 1 << 11;
        const SERVICE = 1 << 12;
        /// A service has caps on its connections.
        const BULKHEAD = 1 << 13;
        /// A rule's rate is zero, so it has no table.
        const DROP_ALL = 1 << 14;
        /// A rule answers with a SYN cookie or a truncated DNS answer.
        const CHALLENGE = 1 << 15;

        /// Some packet meets more than one rule.
        const CHAINS = 1 << 16;
        /// There are allowlist or blocklist entries.
        const LISTS = 1 << 17;
        /// There are bans. They challenge SYNs too.
        const BANS = 1 << 18;
        /// The classifier has switches.
        const SWITCHES = 1 << 19;
        /// The daemon wants samples, for `[protect]`, `top` or `capture`.
        const SAMPLING = 1 << 20;
        /// Some dropped frames are described in the log.
        const DIAGNOSTICS = 1 << 21;
        /// The classifier has groups.
        const GROUPS = 1 << 22;
        /// The bulk list has allows or blocks, and not just the named lists of rules.
        const BULK_LISTINGS = 1 << 23;
        /// The classifier looks up addresses, or the lists that hold them.
        const ADDRESS_LOOKUPS = 1 << 24;
        /// Flows are tracked, and replies are told from other packets.
        const FLOWS = 1 << 25;
        /// A rule limits replies too.
        const REPLY_RULES = 1 << 26;
        /// A rule, a cap or a ban goes by the state of a packet's flow.
        const STATE = 1 << 27;
        /// Fragments follow the first of their datagram.
        const FRAGMENTS = 1 << 28;
        /// A rule's table is too small for its keys, and can grow no further.
        const OVERFLOW = 1 << 29;
        /// A rule is against an attack, and lapses unless the daemon renews its deadline.
        const DEADLINE = 1 << 30;
        /// A rule has its excess wait in a queue.
        const DELAY = 1 << 31;
    }
}

impl Features {
    /// With either of these, a packet may be challenged.
    pub const CHALLENGES: Self = Self::CHALLENGE.union(Self::BANS);

    /// Gives those of the features whose condition holds.
    pub fn when(conditions: impl IntoIterator<Item = (Self, bool)>) -> Self {
        conditions.into_iter().filter(|&(_, holds)| holds).map(|(feature, _)| feature).collect()
    }
}
