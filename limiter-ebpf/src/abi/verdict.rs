//! What becomes of a packet, and why.

use bytemuck::{Pod, Zeroable};
use strum::{FromRepr, IntoStaticStr, VariantArray};

use crate::net::parse::Unparsed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub action: Action,
    pub reason: Reason,
    /// This is no `Option`, since the compiler would spill the unset half of a `None`, which the verifier refuses.
    /// Each field has a word to itself, or the compiler would pack two together and lose track of their constants.
    rule: u64,
}

#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    /// The packet is dropped, and its frame is rewritten into an answer and sent back.
    Answer,
}

/// The numbers index the pinned counters, and the names are those of `status` and the metrics.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Unmatched = 0,
    WithinLimits = 1,
    Allowed = 2,
    NotIp = 3,
    NeighbourDiscovery = 4,
    PacketTooBig = 5,
    /// An index in the compiled policy was out of range. That is a bug, and the packet passes.
    InternalError = 6,
    /// It belongs to a flow that this host started.
    Reply = 7,
    /// It is a SYN that must prove its address, and the kernel is left to answer it.
    LeftToKernel = 8,
    /// It waits its turn in a queue.
    Delayed = 9,
    Limited = 16,
    /// It was limited, and answered with a reset.
    Rejected = 17,
    Malformed = 18,
    TooDeep = 19,
    Blocked = 20,
    Banned = 21,
    BreakerOpen = 22,
    TooManyConnections = 23,
    Shed = 24,
    /// It was answered with a SYN cookie, or with a truncated DNS answer.
    Challenged = 25,
    /// It is a fragment that came before its first one and found no allowance, or another of that datagram.
    OrphanFragment = 26,
}

impl Reason {
    pub const ALL: &[Self] = Self::VARIANTS;
    /// Every reason's number is below this.
    pub const COUNT: usize = 32;

    #[inline(always)]
    pub const fn passes(self) -> bool {
        (self as u32) < Self::Limited as u32
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl From<Unparsed> for Reason {
    #[inline(always)]
    fn from(unparsed: Unparsed) -> Self {
        match unparsed {
            Unparsed::NotIp => Self::NotIp,
            Unparsed::NeighbourDiscovery => Self::NeighbourDiscovery,
            Unparsed::Malformed => Self::Malformed,
            Unparsed::TooDeep => Self::TooDeep,
        }
    }
}

impl Verdict {
    pub const INTERNAL_ERROR: Self = Self::of(Reason::InternalError);

    /// Makes the verdict of a stage that passes or drops a packet by itself.
    #[inline(always)]
    pub const fn of(reason: Reason) -> Self {
        Self { action: if reason.passes() { Action::Pass } else { Action::Drop }, reason, rule: RuleId::NONE.0 as u64 }
    }

    /// Makes the verdict of a rule or a service.
    #[inline(always)]
    pub fn by(rule: RuleId, reason: Reason) -> Self {
        Self { rule: rule.0.into(), ..Self::of(reason) }
    }

    /// Packs it into a word, without any answer.
    #[inline(always)]
    pub fn word(self) -> u64 {
        self.rule << 32 | self.reason as u64
    }

    #[inline(always)]
    pub fn from_word(word: u64) -> Option<Self> {
        Some(Self::by(RuleId((word >> 32) as u32), Reason::from_repr(word & 0xffff_ffff)?))
    }

    /// Has a refusal answered, if `answers`. A service's refusal keeps its reason either way.
    #[inline(always)]
    pub fn answered(self, answers: bool) -> Self {
        let reason = match self.reason {
            Reason::Limited | Reason::Rejected if answers => Reason::Rejected,
            Reason::Rejected => Reason::Limited,
            other => other,
        };
        Self { action: if answers { Action::Answer } else { Action::Drop }, reason, ..self }
    }

    /// Has the packet prove its address.
    #[inline(always)]
    pub fn challenged(self) -> Self {
        Self { action: Action::Answer, reason: Reason::Challenged, ..self }
    }

    /// Gives the verdict for a challenge that cannot be sent. A SYN then fares as it would with no limiter.
    #[inline(always)]
    pub fn unchallenged(self, is_syn: bool) -> Self {
        Self::by(RuleId(self.rule as u32), if is_syn { Reason::LeftToKernel } else { Reason::Limited })
    }

    /// Gives the rule or service that refused the packet, or the only rule that it met.
    #[inline(always)]
    pub fn rule(self) -> Option<RuleId> {
        RuleId(self.rule as u32).some()
    }

    #[inline(always)]
    pub fn refuser(self) -> Option<RuleId> {
        self.rule().filter(|_| self.action != Action::Pass)
    }
}

/// A rule or a service in one bank of the policy.
///
/// ```text
///  12       1    0
/// | number   | bank |
/// ```
///
/// The number places its counters, and stays the same for as long as the rule keeps its name.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct RuleId(pub u32);

impl RuleId {
    /// The most rules and services together.
    pub const COUNT: u32 = 4096;
    pub const NONE: Self = Self(u32::MAX);

    /// Gives it, unless it is [`Self::NONE`].
    #[inline(always)]
    pub fn some(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }

    pub fn new(number: u32, bank: u32) -> Self {
        Self(number << 1 | bank)
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.0 >> 1
    }
}
