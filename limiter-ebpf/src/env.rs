//! What the stages need from the place where they run: maps and helpers in the kernel, vectors on the host.

use crate::{
    abi::{
        bans::{Ban, Offence},
        classifier::Step,
        counters::{CounterPage, RuleCounters},
        features::Features,
        gate::{Gate, check_bit},
        policy::{ListClass, Listing, Policy, PolicyWords},
        rule::CompiledRule,
        settings::Settings,
        specialisation::Specialisation,
        state::GlobalState,
        verdict::{RuleId, Verdict},
    },
    algorithms::{fragments::Fragments, share::Share, tracker::Tracker, window::Rings},
    base::{hints::Hint, time::Nanos, verifier},
    collections::{expiring::Time, table::Memory},
    net::{
        address::{Address, Family},
        answer::{Challenge, dns, tcp},
        frame::Frame,
        packet::{FlowState, Packet},
        parse::{self, Unparsed},
        tunnel::{self, Direction, Peers},
    },
};

/// Memory, clocks and events. An index out of range gives `None`, and the daemon compiles none.
pub trait Env: Rings + PolicyWords {
    /// It is the template of the specialised programs, which takes only packets of the plain form.
    const IS_TEMPLATE: bool = false;

    type Previous: Memory + ?Sized;

    fn settings(&self) -> &Settings;

    /// Gives the constants of a specialised program.
    #[inline(always)]
    fn specialisation(&self) -> Option<&Specialisation> {
        None
    }

    /// Gives a hint, if there is a specialiser to take it.
    #[inline(always)]
    fn hint(hint: Hint, value: u64) {
        if Self::IS_TEMPLATE {
            hint.give(value);
        }
    }

    /// Gives the packet, to be read anew unless it is in registers.
    #[inline(always)]
    fn reloaded(packet: &Packet) -> &Packet {
        if Self::IS_TEMPLATE { packet } else { verifier::reloaded(packet) }
    }

    /// Lets the verifier merge the paths that have given a value. A specialised program has few enough without that.
    #[inline(always)]
    fn merged(value: u64) -> u64 {
        if Self::IS_TEMPLATE { value } else { verifier::untracked(value) }
    }

    /// Gives the memory of the policy before this one, which may be the same.
    fn previous(&self) -> &Self::Previous;

    /// Says whether the policy in force needs any of these features.
    #[inline(always)]
    fn has(&self, feature: Features) -> bool {
        self.settings().features.intersects(feature)
    }

    fn coarse_now(&self) -> Nanos;
    fn fine_now(&self) -> Nanos;

    /// Gives a word of the bulk list.
    fn bulk_list(&self, index: u32) -> Option<u64>;

    /// Gives what the bulk list says of an address now.
    #[inline(always)]
    fn bulk_listing(&self, family: Family, address: &Address) -> Option<Listing> {
        let word = |index| self.bulk_list(index);
        Listing(self.settings().bulk_list.find(family, address, word)?).at(|| self.coarse_now(), word)
    }

    fn rule(&self, id: RuleId) -> Option<&CompiledRule>;
    fn shared(&self) -> &GlobalState;

    fn tracker(&self) -> &Tracker;
    /// Without these, each fragment is judged by itself.
    fn fragments(&self) -> Option<&Fragments>;

    /// Gives the time as the tracker counts it.
    #[inline(always)]
    fn flow_time(&self) -> Time {
        Time::of(self.coarse_now())
    }

    /// Gives the state to take a packet to have, where the other half of its flow cannot be seen.
    #[inline(always)]
    fn assumed_state(&self, _: &Packet) -> Option<FlowState> {
        None
    }

    /// Counts strikes against the flow of a refused datagram.
    #[inline(always)]
    fn strike_flow(&self, packet: &Packet, strikes: u64) {
        self.tracker().strike(packet, strikes, self.flow_time());
    }

    /// Lends a page of this CPU's counters.
    fn counters<R>(&self, page: u32, change: impl FnOnce(&mut CounterPage) -> R) -> Option<R>;

    #[inline(always)]
    fn rule_counters<R>(&self, id: RuleId, change: impl FnOnce(&mut RuleCounters) -> R) -> Option<R> {
        self.counters(CounterPage::of(id), |page| change(page.rule(id)))
    }

    /// Gives the gate of a breaker. Without one, a service refuses nothing.
    #[inline(always)]
    fn gate(&self, _: u32) -> Option<&Gate> {
        None
    }

    /// Says whether one of the daemon's health checks has this local port.
    #[inline(always)]
    fn is_health_check(&self, port: u16) -> bool {
        let (gate, bit) = check_bit(port);
        self.gate(gate).is_some_and(|gate| gate.check_ports.get() & bit != 0)
    }

    /// Gives a word of the filter in front of the bans. Without a filter, every key is looked up.
    #[inline(always)]
    fn ban_filter(&self, _: u32) -> Option<u64> {
        Some(u64::MAX)
    }

    fn ban(&self, key: u64) -> Option<Ban>;
    /// Tells the daemon, and says whether the queue had room.
    fn report(&self, offence: &Offence) -> bool;
}

/// The parts of stages that the general program runs as global functions. Anywhere else they are inlined.
///
/// The verifier checks a global function once, however many paths lead to it. `None` is an internal error.
pub trait Subprograms: Env {
    /// Gives the total at the end of a list, if it sheds the packet before any rule is charged.
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId>;
    /// Gives this host's share of a rule. If `counts`, the packet adds to its key's demand.
    fn fleet_share(&self, packet: &Packet, id: RuleId, counts: bool) -> Option<Share>;
    /// Charges a packet to a rule, and says whether it fits.
    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool>;
    /// Does the same for a fragment whose first one has passed.
    fn overdraw(&self, packet: &Packet, id: RuleId, share: Share) -> Option<bool>;
    fn refund(&self, packet: &Packet, id: RuleId, share: Share);
    /// Moves the packet's key from the table that the rule had before.
    fn migrate(&self, packet: &Packet, id: RuleId);
    /// Gives a key that an overflowing table does not have the debt that such keys have.
    fn presume_debt(&self, packet: &Packet, id: RuleId);
    /// Notes the verdict on a fragment, and says whether it stands.
    fn note_fragment(&self, policy: Policy, packet: &Packet, verdict: Verdict) -> bool;
    /// Counts a refusal towards a ban.
    fn strike(&self, packet: &Packet, id: RuleId);
}

/// The subprograms that read a frame of type `F` too.
pub trait FrameSubprograms<F>: Env {
    /// Sets what a fragment is charged, and gives the verdict on its first one if that is known.
    fn find_datagram(&self, frame: &F, policy: Policy, packet: &mut Packet) -> Option<Verdict>;
    /// Gives the index of the result of the lookup at word `index`.
    fn look_up(&self, frame: &F, packet: &Packet, index: u32, class: ListClass) -> Option<u32>;
    /// Gives the first rule that the packet matches in the group at word `index`, and notes the others in it.
    fn match_group(&self, frame: &F, packet: &mut Packet, index: u32, class: ListClass) -> Option<Step>;
    /// Sends a packet that has passed its rules to the queue of the one that delays it, and says whether it must wait.
    fn delay(&self, frame: &F, packet: &Packet) -> bool;
}

/// A frame at a hook, and what that hook can do with it. XDP runs each of these as a global function too.
pub trait Context: Frame {
    #[inline(always)]
    fn parse(&self, packet: &mut Packet) -> Result<(), Unparsed> {
        parse::any(self, packet)
    }

    #[inline(always)]
    fn decapsulate(&self, peers: &Peers, direction: Direction, packet: &mut Packet) -> Result<(), Unparsed> {
        tunnel::decapsulate(self, peers, direction, packet)
    }

    /// Reads any frame into a blank packet: of a tunnel with one of `peers`, the inner one.
    #[inline(always)]
    fn parse_inner(&self, peers: &Peers, direction: Direction, packet: &mut Packet) -> Result<(), Unparsed> {
        self.parse(packet)?;
        if peers.is_empty() { Ok(()) } else { self.decapsulate(peers, direction, packet) }
    }

    /// Says whether a packet is for this hook to judge. One that may be delayed is not for XDP, which cannot queue.
    #[inline(always)]
    fn judges(&self, _may_be_delayed: bool) -> bool {
        true
    }

    /// Takes note of the segments that the kernel has merged into the packet.
    #[inline(always)]
    fn split(&self, _: &mut Packet) {}

    /// Rewrites the frame into its reset, and says whether it could.
    #[inline(always)]
    fn reset(&mut self, env: &impl Env, packet: &Packet) -> bool {
        tcp::reset(self, packet, || env.shared().resets.admit(env.coarse_now())).is_some()
    }

    /// Works out how the packet can be made to prove its address. Only the kernel has listeners to make cookies for.
    #[inline(always)]
    fn prepare_challenge(&self, packet: &Packet) -> Option<Challenge> {
        dns::is_query(self, packet).then_some(Challenge::TRUNCATION)
    }

    /// Rewrites the frame into that challenge, and says whether it could.
    #[inline(always)]
    fn challenge(&mut self, packet: &Packet, challenge: Challenge) -> bool {
        challenge.write(self, packet).is_some()
    }

    #[inline(always)]
    fn is_reply<E: Env>(&self, env: &E, packet: &Packet) -> bool {
        env.tracker().is_reply(self, packet, env.flow_time())
    }

    /// Gives the state of a packet that is no reply and no SYN.
    #[inline(always)]
    fn state(&self, env: &impl Env, packet: &Packet) -> FlowState {
        env.tracker().state(self, packet, env.flow_time())
    }

    /// Says whether it comes from this host, over the loopback device.
    #[inline(always)]
    fn is_local(&self) -> bool {
        false
    }

    /// Says whether a segment leaves a service within its caps on connections. Only the kernel has sockets to count.
    #[inline(always)]
    fn fits_caps(&self, _: &Packet, _: RuleId) -> Option<bool> {
        Some(true)
    }

    /// Offers the frame to the sampler. Only the kernel has a daemon to send samples to.
    #[inline(always)]
    fn sample<E: Env>(&self, _: &E, _: &Packet, _: Verdict) {}
}
