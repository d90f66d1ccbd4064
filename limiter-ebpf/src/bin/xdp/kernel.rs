//! The maps, and the [`Env`] that they make. The daemon creates the arrays and the hash at the size that the policy needs.

use aya_ebpf::{
    helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns},
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use limiter_ebpf::{
    Env,
    abi::{
        counters::{Page, RuleId},
        direct_maps,
        gate::Gate,
        settings::{Flag, Settings},
    },
    algorithms::{share::Share, window::Window},
    base::{
        time::Nanos,
        word::{CacheLine, Word, opaque},
    },
    collections::{
        arena::Arena,
        table::{EvictionScore, SlotHandle, Table},
    },
    env::Shared,
    net::packet::Packet,
    stages::{
        bans::{self, Ban, Offence},
        classify::Step,
        limits::{
            self, fleet,
            limit::{self, Rule},
        },
    },
};

/// Mutable only so that the compiler does not fold these values in. The daemon fills it, and the kernel freezes it.
#[unsafe(no_mangle)]
#[unsafe(link_section = ".rodata.settings")]
static mut SETTINGS: Settings = Settings::LEAN;

#[map]
static LIST: Array<u64> = Array::with_max_entries(1, 0);
#[map]
static COUNTERS: PerCpuArray<Page> = PerCpuArray::with_max_entries(1, 0);
#[map]
static GATES: Array<Gate> = Array::with_max_entries(1, 0);
#[map]
static BANS: HashMap<u64, Ban> = HashMap::with_max_entries(1, 0);
#[map]
static OFFENCES: RingBuf = RingBuf::with_byte_size(256 << 10, 0);

/// A mark that the daemon replaces. It is loaded anew at each use, which is cheaper than to keep it.
#[inline(always)]
fn marked<const MARK: u64>() -> u64 {
    let value;
    // SAFETY: it only sets the register.
    unsafe { core::arch::asm!("{0} = {mark} ll", out(reg) value, mark = const MARK, options(nomem, nostack)) };
    value
}

#[inline(always)]
fn element<T, const ADDRESS: u64, const LENGTH: u64>(index: u32) -> Option<&'static T> {
    let index = opaque(index.into());
    // SAFETY: the array has that many elements.
    (index < marked::<LENGTH>()).then(|| unsafe { at(marked::<ADDRESS>() + index * size_of::<T>() as u64) })
}

#[inline(always)]
fn first<T, const ADDRESS: u64>() -> &'static T {
    // SAFETY: no array is empty.
    unsafe { at(marked::<ADDRESS>()) }
}

/// # Safety
///
/// `address` is that of an element of a flat array of `T`.
#[inline(always)]
unsafe fn at<T>(address: u64) -> &'static T {
    // SAFETY: the program keeps its maps alive. While packets run, the daemon writes only whole words, or the bank
    // that none reads.
    unsafe {
        core::hint::assert_unchecked(address != 0);
        &*(address as *const T)
    }
}

/// An element of one of the [`flat`] arrays.
macro_rules! element {
    ($array:ident, $index:expr) => {
        element::<_, { direct_maps::$array.address_mark }, { direct_maps::$array.length_mark }>($index)
    };
}

#[inline(always)]
pub fn settings() -> &'static Settings {
    let settings = &raw const SETTINGS;
    // SAFETY: nothing writes it once the program is loaded.
    unsafe { &*settings }
}

/// The verifier removes the branches of a feature that is off, but leaves the loads and spills around them. When
/// `LEAN`, the compiler knows which are off, and leaves nothing.
pub struct Maps<const LEAN: bool>;

pub const KERNEL: Maps<false> = Maps;

impl<const LEAN: bool> Maps<LEAN> {
    #[inline(always)]
    fn manual_time(&self) -> Option<Nanos> {
        settings().manual_clock.on().then(|| Nanos(self.shared().map_or(0, |shared| shared.time.get())))
    }
}

impl<const LEAN: bool> Arena for Maps<LEAN> {
    #[inline(always)]
    fn line(&self, index: u32) -> Option<&CacheLine> {
        element!(ARENA, index)
    }

    #[inline(always)]
    fn word(&self, index: u32) -> Option<&Word> {
        element!(ARENA_WORDS, index)
    }

    #[inline(always)]
    fn pair(&self, index: u32) -> Option<&[Word; 2]> {
        element!(ARENA_PAIRS, index)
    }

    #[inline(always)]
    fn insert_or_evict(&self, table: &Table, key: u64, score: &EvictionScore) -> SlotHandle {
        SlotHandle(limiter_claim(table, key, score))
    }
}

impl<const LEAN: bool> Env for Maps<LEAN> {
    const IS_LEAN: bool = LEAN;

    #[inline(always)]
    fn settings(&self) -> &Settings {
        if LEAN { &Settings::LEAN } else { settings() }
    }

    #[inline(always)]
    fn coarse_now(&self) -> Nanos {
        // SAFETY: the helper takes nothing. The verifier turns it into a load.
        self.manual_time().unwrap_or_else(|| Nanos(unsafe { bpf_jiffies64() }.wrapping_mul(settings().tick)))
    }

    #[inline(always)]
    fn fine_now(&self) -> Nanos {
        // SAFETY: the helper takes nothing.
        self.manual_time().unwrap_or_else(|| Nanos(unsafe { bpf_ktime_get_ns() }))
    }

    #[inline(always)]
    fn bank(&self) -> Option<u64> {
        Some(first::<Word, { direct_maps::POLICY.address_mark }>().get())
    }

    #[inline(always)]
    fn policy(&self, index: u32) -> Option<u64> {
        element!(POLICY, index).copied()
    }

    #[inline(always)]
    fn list(&self, index: u32) -> Option<u64> {
        LIST.get(index).copied()
    }

    #[inline(always)]
    fn rule(&self, id: RuleId) -> Option<&Rule> {
        element!(RULES, id.0)
    }

    #[inline(always)]
    fn shared(&self) -> Option<&Shared> {
        Some(first::<_, { direct_maps::SHARED.address_mark }>())
    }

    #[inline(always)]
    fn counters<R>(&self, page: u32, change: impl FnOnce(&mut Page) -> R) -> Option<R> {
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
        unsafe { BANS.get(key) }.copied()
    }

    #[inline(always)]
    fn report(&self, offence: &Offence) -> bool {
        OFFENCES.output::<Offence>(offence, 0).is_ok()
    }

    #[inline(always)]
    fn shed_early(&self, packet: &Packet, first: Step) -> Option<RuleId> {
        u32::try_from(limiter_shed(packet, first.0)).ok().map(RuleId)
    }

    #[inline(always)]
    fn share(&self, packet: &Packet, id: RuleId, counts: bool) -> Share {
        Share::of_parts(limiter_share(packet, id.0, counts.into()))
    }

    #[inline(always)]
    fn charge(&self, packet: &Packet, id: RuleId, share: Share) -> bool {
        limiter_charge(packet, id.0, share.parts()) != 0
    }

    #[inline(always)]
    fn refund(&self, packet: &Packet, id: RuleId, share: Share) {
        limiter_refund(packet, id.0, share.parts());
    }

    #[inline(always)]
    fn sum_ring(&self, window: &Window, ring: u32, time: u64, owned: u64) -> u64 {
        limiter_ring(window, ring, time, owned)
    }

    #[inline(always)]
    fn strike(&self, packet: &Packet, rule: RuleId) {
        limiter_strike(packet, rule.0);
    }
}

// A global function takes scalars and pointers that may be null, and returns an integer. Linux 6.1 verifies one even
// when nothing calls it, so each begins by asking whether its feature is on.

#[inline(always)]
pub fn when<'a>(feature: Flag, packet: *const Packet) -> Option<&'a Packet> {
    // SAFETY: the verifier lets a caller pass only null or a whole packet, which outlives the call.
    unsafe { packet.as_ref() }.filter(|_| feature.on())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_claim(table: *const Table, key: u64, score: *const EvictionScore) -> u64 {
    // SAFETY: the verifier lets a caller pass only null or a whole value, which outlives the call.
    let given = unsafe { table.as_ref().zip(score.as_ref()) };
    given
        .and_then(|(table, score)| table.insert_or_evict(&KERNEL, key, score))
        .map_or(SlotHandle::VOID, |slot| slot.handle())
        .0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_shed(packet: *const Packet, first: u64) -> u64 {
    let refuser = when(settings().shedding, packet).and_then(|packet| limits::shed_early(&KERNEL, packet, Step(first)));
    refuser.map_or(u64::MAX, |id| id.0.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_share(packet: *const Packet, id: u32, counts: u32) -> u64 {
    let share = when(settings().fleet, packet).and_then(|packet| fleet::share(&KERNEL, packet, RuleId(id), counts));
    share.unwrap_or(Share::WHOLE).parts()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_charge(packet: *const Packet, id: u32, share: u64) -> u32 {
    let share = Share::of_parts(share);
    when(settings().chains, packet).is_none_or(|packet| limit::charge(&KERNEL, packet, RuleId(id), share)).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_refund(packet: *const Packet, id: u32, share: u64) -> u32 {
    let share = Share::of_parts(share);
    when(settings().chains, packet)
        .and_then(|packet| limit::refund(&KERNEL, packet, RuleId(id), share))
        .is_some()
        .into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_strike(packet: *const Packet, id: u32) -> u32 {
    when(settings().strikes, packet).and_then(|packet| bans::strike(&KERNEL, packet, RuleId(id))).is_some().into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn limiter_ring(window: *const Window, ring: u32, time: u64, owned: u64) -> u64 {
    // SAFETY: the verifier lets a caller pass only null or a whole value, which outlives the call.
    unsafe { window.as_ref() }.and_then(|window| window.sum_ring(&KERNEL, ring, time, owned)).unwrap_or(0)
}
