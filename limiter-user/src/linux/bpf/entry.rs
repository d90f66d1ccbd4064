//! The one program that the drivers see, and the slot through which it jumps to the pipeline.
//!
//! Both are pinned, and every later daemon of any version uses them, so neither may change its shape or its name.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Map, MapData, ProgramArray},
    programs::{ProgramFd, ProgramInfo},
};

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY;

use super::{maps, program, sys};

const PROGRAM_PIN: &str = "entry";
/// The kernel empties a program array that is neither pinned nor open.
const SLOT_PIN: &str = "pipeline";

/// The ingress hook jumps through this one, if it is filled.
const TC_SLOT_PIN: &str = "pipeline-tc";

pub struct EntryProgram {
    pub id: u32,
    program: OwnedFd,
    slot: ProgramArray<MapData>,
    /// The same map, since aya cannot read a program array.
    slot_map: MapData,
    pub tc_slot: MapData,
}

impl EntryProgram {
    /// Opens the one that is pinned in `pins`, or else loads and pins that of `object`.
    pub fn open_or_load(pins: &Path, object: &mut Ebpf) -> Result<Self> {
        let (program_pin, slot_pin) = (pins.join(PROGRAM_PIN), pins.join(SLOT_PIN));
        if !program_pin.exists() || !slot_pin.exists() {
            _ = (fs::remove_file(&program_pin), fs::remove_file(&slot_pin));
            object.map("PIPELINE").context("the BPF object is out of date")?.pin(&slot_pin)?;
            program::verify(object, "limiter")?.pin(&program_pin)?;
        }
        let (id, program) = (ProgramInfo::from_pin(&program_pin)?.id(), sys::open_pinned(&program_pin)?);
        let slot = Map::ProgramArray(MapData::from_pin(&slot_pin)?).try_into()?;
        let tc_pin = pins.join(TC_SLOT_PIN);
        if !tc_pin.exists() {
            maps::create::<u32, u32>("limiter_tc", BPF_MAP_TYPE_PROG_ARRAY, 1, 0)?.pin(&tc_pin)?;
        }
        Ok(Self { id, program, slot, tc_slot: MapData::from_pin(tc_pin)?, slot_map: MapData::from_pin(slot_pin)? })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    /// Gives the id of the program in the slot.
    pub fn pipeline(&self) -> Option<u32> {
        sys::program_in(self.slot_map.fd().as_fd()).ok()
    }

    /// Turns the packets of every interface to a pipeline, in one step for each kind of hook.
    pub fn set(&mut self, xdp: &ProgramFd, tc: Option<&ProgramFd>) -> Result<()> {
        let refused = "the kernel refused to switch to the new program";
        let mut tc_slot = ProgramArray::try_from(Map::ProgramArray(maps::duplicate(&self.tc_slot)?))?;
        // XDP may leave packets to tc, so that is there first and goes last.
        tc.map(|tc| tc_slot.set(0, tc, 0)).transpose().context(refused)?;
        self.slot.set(0, xdp, 0).context(refused)?;
        if tc.is_none() {
            // It fails if it is empty already.
            _ = tc_slot.clear_index(&0);
        }
        Ok(())
    }
}
