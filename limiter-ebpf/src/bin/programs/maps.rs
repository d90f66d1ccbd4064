//! The maps, and the [`Env`] that they make. The daemon creates each at the size that the policy needs.

use core::mem::MaybeUninit;

use aya_ebpf::{
    helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns},
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use limiter_ebpf::{
    abi::{
        bans::{Ban, Offence},
        counters::CounterPage,
        direct_maps,
        features::Features,
        gate::Gate,
        policy::{Policy, PolicyWords, TrieId},
        rule::CompiledRule,
        settings::Settings,
        specialisation::Specialisation,
        state::GlobalState,
        verdict::RuleId,
    },
    algorithms::{
        fragments::Fragments,
        tracker::Tracker,
        window::{Rings, Window},
    },
    base::{
        time::Nanos,
        verifier::{in_order, opaque},
        word::{CacheLine, Word},
    },
    collections::table::{Memory, SlotHandle, Table},
    env::Env,
    net::packet::Packet,
};

/// It is mutable only so that the compiler does not fold these values in. The daemon fills it, and the kernel freezes
/// it.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata.settings")]
static mut SETTINGS: Settings = Settings::EMPTY;

#[map]
static LIST: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static COUNTERS: PerCpuArray<CounterPage> = PerCpuArray::with_max_entries(1, 0);
#[map]
static GATES: Array<Gate> = Array::with_max_entries(1, 0);
#[map]
static BANS: HashMap<u64, Ban> = HashMap::with_max_entries(1, 0);
#[map]
static OFFENCES: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

/// This holds the packet at hand, which would take an eighth of the stack.
#[map]
static PACKET: PerCpuArray<MaybeUninit<Packet>> = PerCpuArray::with_max_entries(1, 0);

/// Gives this CPU's room for a packet, which is always there.
///
/// # Safety
///
/// Nothing else in this run of the program uses it meanwhile. These programs do not nest.
#[inline(always)]
pub unsafe fn packet_storage<'a>() -> Option<&'a mut MaybeUninit<Packet>> {
    // SAFETY: the value is this CPU's, and the caller vouches for the rest.
    PACKET.get_ptr_mut(0).map(|packet| unsafe { &mut *packet })
}

/// Gives what the daemon has put in for a placeholder. It is loaded anew at each use, which is cheaper than to keep it.
#[inline(always)]
fn relocated<const PLACEHOLDER: u64>() -> u64 {
    let value;
    // SAFETY: it only sets the register.
    unsafe { core::arch::asm!("{0} = {1} ll", out(reg) value, const PLACEHOLDER, options(nomem, nostack)) };
    value
}

#[inline(always)]
fn element<T, const ADDRESS: u64, const LENGTH: u64>(index: u32) -> Option<&'static T> {
    let index = opaque(index.into());
    // SAFETY: the array has that many elements.
    (index < relocated::<LENGTH>()).then(|| unsafe { at(relocated::<ADDRESS>() + index * size_of::<T>() as u64) })
}

#[inline(always)]
fn first<T, const ADDRESS: u64>() -> &'static T {
    // SAFETY: no array is empty.
    unsafe { at(relocated::<ADDRESS>()) }
}

/// # Safety
///
/// `address` is that of an element of a direct map of `T`.
#[inline(always)]
unsafe fn at<T>(address: u64) -> &'static T {
    // SAFETY: the program keeps its maps alive. While packets run, the daemon writes only whole words, or the bank
    // that none reads.
    unsafe {
        core::hint::assert_unchecked(address != 0);
        &*(address as *const T)
    }
}

/// Gives an element of one of the [`direct_maps`].
macro_rules! element {
    ($array:ident, $index:expr) => {
        element::<_, { direct_maps::$array.address }, { direct_maps::$array.length }>($index)
    };
}

#[inline(always)]
pub fn settings() -> &'static Settings {
    let settings = &raw const SETTINGS;
    // SAFETY: nothing writes it once the program is loaded.
    unsafe { &*settings }
}

/// The maps, for the template or for any other program.
pub struct Maps<const IS_TEMPLATE: bool>;

pub const MAPS: Maps<false> = Maps;

impl<const IS_TEMPLATE: bool> Maps<IS_TEMPLATE> {
    #[inline(always)]
    fn manual_time(&self) -> Option<Nanos> {
        (relocated::<{ direct_maps::MANUAL_CLOCK }>() != 0).then(|| Nanos(self.shared().time.get()))
    }
}

impl<const IS_TEMPLATE: bool> Memory for Maps<IS_TEMPLATE> {
    #[inline(always)]
    fn line(&self, index: u32) -> Option<&CacheLine> {
        element!(STATE, index)
    }

    #[inline(always)]
    fn word(&self, index: u32) -> Option<&Word> {
        element!(STATE_WORDS, index)
    }

    #[inline(always)]
    fn pair(&self, index: u32) -> Option<&[Word; 2]> {
        element!(STATE_PAIRS, index)
    }

    #[inline(always)]
    fn insert_or_evict(&self, table: &Table, key: u64, now: u64) -> SlotHandle {
        SlotHandle(limiter_insert(table, key, now))
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_insert(table: *const Table, key: u64, now: u64) -> u64 {
    // SAFETY: the verifier lets a caller pass only null or a whole value, which outlives the call.
    let handle = SlotHandle::from(unsafe { table.as_ref() }.and_then(|table| table.insert_or_evict(&MAPS, key, now)));
    if MAPS.shared().is_first_eviction(handle.outcome()) {
        // A record that is no offence only wakes the daemon.
        _ = OFFENCES.output::<u64>(&settings().tick, 0);
    }
    handle.0
}

/// The state map of the policy before.
pub struct Previous;

impl Memory for Previous {
    #[inline(always)]
    fn line(&self, index: u32) -> Option<&CacheLine> {
        element!(PREVIOUS, index)
    }
}

impl<const IS_TEMPLATE: bool> Rings for Maps<IS_TEMPLATE> {
    #[inline(always)]
    fn longest_ring(&self) -> u32 {
        settings().longest_ring
    }

    #[inline(always)]
    fn roll(&self, window: &Window, head: u32, ring: u32, now: u64) {
        limiter_roll(window, head, ring, now);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_roll(window: *const Window, head: u32, ring: u32, now: u64) -> u32 {
    // SAFETY: the verifier lets a caller pass only null or a whole value, which outlives the call.
    let window = unsafe { window.as_ref() }.filter(|_| MAPS.longest_ring() != 0);
    window.and_then(|window| window.roll(&MAPS, head, ring, now)).is_some().into()
}

impl<const IS_TEMPLATE: bool> PolicyWords for Maps<IS_TEMPLATE> {
    #[inline(always)]
    fn policy(&self, index: u32) -> Option<u64> {
        element!(POLICY, index).copied()
    }

    #[inline(always)]
    fn record<const N: usize>(&self, index: u32) -> Option<[u64; N]> {
        let (index, length) = (opaque(index.into()), relocated::<{ direct_maps::POLICY.length }>());
        let address = || relocated::<{ direct_maps::POLICY.address }>() + index * size_of::<u64>() as u64;
        // SAFETY: the array has that many words, and is longer than any record.
        (index <= length - N as u64).then(|| *unsafe { at(address()) })
    }

    #[inline(always)]
    fn has_groups(&self) -> bool {
        self.has(Features::GROUPS)
    }

    #[inline(always)]
    fn depth(&self, trie: TrieId) -> u32 {
        settings().depths[trie as usize]
    }

    #[inline(always)]
    fn current(&self) -> Policy {
        Policy(first::<Word, { direct_maps::POLICY.address }>().get())
    }
}

impl<const IS_TEMPLATE: bool> Env for Maps<IS_TEMPLATE> {
    const IS_TEMPLATE: bool = IS_TEMPLATE;

    type Previous = Previous;

    #[inline(always)]
    fn previous(&self) -> &Previous {
        &Previous
    }

    #[inline(always)]
    fn fragments(&self) -> Option<&Fragments> {
        Some(first::<_, { direct_maps::FRAGMENTS.address }>())
    }

    #[inline(always)]
    fn settings(&self) -> &Settings {
        settings()
    }

    #[inline(always)]
    fn specialisation(&self) -> Option<&Specialisation> {
        IS_TEMPLATE.then(first::<_, { direct_maps::SPECIALISATION.address }>)
    }

    #[inline(always)]
    fn has(&self, feature: Features) -> bool {
        in_order(direct_maps::HAS_FEATURES | u64::from(feature.bits())) != 0
    }

    #[inline(always)]
    fn coarse_now(&self) -> Nanos {
        // SAFETY: the helper takes nothing. The verifier turns it into a load.
        self.manual_time()
            .unwrap_or_else(|| Nanos(unsafe { bpf_jiffies64() }.wrapping_mul(relocated::<{ direct_maps::TICK }>())))
    }

    #[inline(always)]
    fn fine_now(&self) -> Nanos {
        // SAFETY: the helper takes nothing.
        self.manual_time().unwrap_or_else(|| Nanos(unsafe { bpf_ktime_get_ns() }))
    }

    #[inline(always)]
    fn bulk_list(&self, index: u32) -> Option<u64> {
        LIST.get(index).copied()
    }

    #[inline(always)]
    fn rule(&self, id: RuleId) -> Option<&CompiledRule> {
        element!(RULES, id.0)
    }

    #[inline(always)]
    fn shared(&self) -> &GlobalState {
        first::<_, { direct_maps::SHARED.address }>()
    }

    #[inline(always)]
    fn tracker(&self) -> &Tracker {
        first::<_, { direct_maps::FLOWS.address }>()
    }

    #[inline(always)]
    fn counters<R>(&self, page: u32, change: impl FnOnce(&mut CounterPage) -> R) -> Option<R> {
        // SAFETY: the page is this CPU's, XDP programs do not nest, and no caller borrows two pages at once.
        COUNTERS.get_ptr_mut(page).map(|page| change(unsafe { &mut *page }))
    }

    #[inline(always)]
    fn gate(&self, index: u32) -> Option<&Gate> {
        GATES.get(index)
    }

    #[inline(always)]
    fn ban_filter(&self, index: u32) -> Option<u64> {
        element!(BAN_FILTER, index).copied()
    }

    #[inline(always)]
    fn ban(&self, key: u64) -> Option<Ban> {
        // SAFETY: the value is copied at once, and its memory outlives the program's run.
        unsafe { BANS.get(&key) }.copied()
    }

    #[inline(always)]
    fn report(&self, offence: &Offence) -> bool {
        OFFENCES.output::<Offence>(offence, 0).is_ok()
    }
}
