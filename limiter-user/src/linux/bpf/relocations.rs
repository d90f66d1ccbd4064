//! Replaces the object's placeholders for the [`direct_maps`] and the policy's settings.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::Result;
use aya::maps::MapData;
use aya_obj::generated::BPF_PSEUDO_MAP_VALUE;
use limiter_ebpf::abi::{
    direct_maps::{self, DirectMap},
    settings::Settings,
};

/// The opcode of the instruction, two words long, that loads 64 bits. Each word has half of them in its upper half.
const LOAD_WIDE: u64 = 0x18;
const SOURCE_SHIFT: u32 = 12;
const LOWER: u64 = u32::MAX as u64;

/// Has `code` refer to those of `maps` that are direct. They must stay open until it is verified.
///
/// `unmade` gives a descriptor for each that has no map.
pub fn fill(
    code: &mut [u64],
    settings: &Settings,
    maps: &[(&str, &MapData)],
    unmade: &[(DirectMap, i32)],
) -> Result<()> {
    let address = |array: DirectMap, descriptor: i32| {
        (array.address, (descriptor as u64) << 32 | u64::from(BPF_PSEUDO_MAP_VALUE) << SOURCE_SHIFT)
    };
    let mut values =
        vec![(direct_maps::TICK, settings.tick << 32), (direct_maps::MANUAL_CLOCK, settings.manual_clock << 32)];
    values.extend(unmade.iter().map(|&(array, descriptor)| address(array, descriptor)));
    for array in direct_maps::ALL {
        let Some((_, map)) = maps.iter().find(|(name, _)| *name == array.name) else { continue };
        values.push(address(array, map.fd().as_fd().as_raw_fd()));
        values.push((array.length, (u64::from(map.info()?.value_size()) / array.element_size as u64) << 32));
    }
    for at in 1..code.len() {
        let placeholder = (code[at - 1] as u8 == LOAD_WIDE as u8).then(|| code[at] & !LOWER | code[at - 1] >> 32);
        let asked = placeholder.filter(|placeholder| placeholder & !LOWER == direct_maps::HAS_FEATURES);
        let has = asked.map(|asked| u64::from(asked as u32 & settings.features.bits() != 0) << 32);
        if let Some(value) = has.or_else(|| Some(values.iter().find(|(known, _)| Some(*known) == placeholder)?.1)) {
            (code[at - 1], code[at]) = (code[at - 1] & LOWER | value, 0);
        }
    }
    Ok(())
}
