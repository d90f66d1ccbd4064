//! The optional parts of the packet path.
//!
//! The compiler notes which of them each rule needs, and which the policy does. Code asks for a feature before it uses
//! it, so one that is off is removed: by the verifier, or before that from code that was compiled without it.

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
    /// A rule that needs no more than these is charged without a call, by code that is compiled for just these.
    pub const INLINE: Self =
        Self::FINE_CLOCK.union(Self::WIDE_KEY).union(Self::RESET).union(Self::STRIKES).union(Self::CHALLENGE);

    /// A rule with one of these, or in a chain, is charged by a call in [`Self::GENERAL`].
    pub const CALLED: Self =
        Self::from_bits_retain(0xffff).difference(Self::INLINE).union(Self::CHAINS).union(Self::DEADLINE);

    /// With either of these, a packet may be challenged.
    pub const CHALLENGES: Self = Self::CHALLENGE.union(Self::BANS);

    const BASIC: Self = Self::FLOWS;
    const DROPS: Self = Self::BASIC.union(Self::SAMPLING).union(Self::DROP_ALL).union(Self::SWITCHES);
    const LISTED: Self = Self::DROPS.union(Self::LISTS).union(Self::BULK_LISTINGS).union(Self::BANS);
    const BANNING: Self = Self::LISTED.union(Self::STRIKES).union(Self::WIDE_KEY).union(Self::FINE_CLOCK);
    const METERS: Self = Self::LISTED
        .union(Self::WINDOW)
        .union(Self::WARMUP)
        .union(Self::OBSERVE)
        .union(Self::FLEET)
        .union(Self::WIDE_KEY)
        .union(Self::FINE_CLOCK);
    const SHARED: Self = Self::LISTED
        .union(Self::TOTAL)
        .union(Self::SHEDDING)
        .union(Self::FAIRNESS)
        .union(Self::PREFETCH)
        .union(Self::WIDE_KEY);
    /// A plain program leaves every packet that needs one of these to [`Self::GENERAL`].
    const DEFERRED: Self = Self::FRAGMENTS.union(Self::STATE);
    pub const GENERAL: &str = "limiter_full";

    /// The programs that another may jump to, in the order of their array.
    pub const FOLLOWERS: [&str; 3] = [Self::GENERAL, "limiter_damaged", "limiter_deep"];

    /// The pipeline is compiled into one program for each of these. The daemon loads the first that has all it needs.
    ///
    /// The verifier removes the branches of a feature that is off, but leaves the register spills around them. All but
    /// the last are plain: they hand their packet to no subprogram, and so can keep it in registers. They take only
    /// packets of the plain form, and pass the others on to the last.
    pub const PROGRAMS: [(&str, Self); 6] = [
        ("limiter_basic", Self::BASIC),
        ("limiter_drops", Self::DROPS),
        ("limiter_bans", Self::BANNING),
        ("limiter_meters", Self::METERS),
        ("limiter_shared", Self::SHARED),
        (Self::GENERAL, Self::all()),
    ];

    /// Gives those of the features whose condition holds.
    pub fn when(conditions: impl IntoIterator<Item = (Self, bool)>) -> Self {
        conditions.into_iter().filter(|&(_, holds)| holds).map(|(feature, _)| feature).collect()
    }

    /// Gives the name of the program that runs a policy with these features.
    pub fn program(self) -> &'static str {
        let needed = self.difference(Self::DEFERRED);
        Self::PROGRAMS
            .into_iter()
            .find(|(_, compiled)| compiled.contains(needed))
            .map_or(Self::GENERAL, |(name, _)| name)
    }
}
