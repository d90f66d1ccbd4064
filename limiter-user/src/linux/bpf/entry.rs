//! The one program that the drivers see, and the slots through which it jumps to the pipeline.
//!
//! All are pinned, and every later daemon of any version uses them, so none may change its shape or its name.

use std::{
    fs,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result};
use aya::{Ebpf, maps::MapData, programs::ProgramInfo};

use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY;

use super::{maps, program, specialised::Slot, sys};

const PROGRAM_PIN: &str = "entry";
/// The kernel empties a program array that is neither pinned nor open.
const SLOT_PIN: &str = "pipeline";

/// The entry program tries this one first.
const SPECIALISED_PIN: &str = "pipeline-specialised";
/// The ingress hook jumps through this one, if it is filled.
const TC_SLOT_PIN: &str = "pipeline-tc";

pub struct EntryProgram {
    pub id: u32,
    program: OwnedFd,
    pub slot: MapData,
    pub specialised: Slot,
    pub tc_slot: MapData,
}

impl EntryProgram {
    /// Opens the one that is pinned in `pins`, or else loads and pins that of `object`.
    pub fn open_or_load(pins: &Path, object: &mut Ebpf) -> Result<Self> {
        let [program_pin, slot_pin, specialised_pin] =
            [PROGRAM_PIN, SLOT_PIN, SPECIALISED_PIN].map(|pin| pins.join(pin));
        if !program_pin.exists() || !slot_pin.exists() || !specialised_pin.exists() {
            for (name, pin) in [("PIPELINE", &slot_pin), ("SPECIALISED", &specialised_pin)] {
                _ = (fs::remove_file(&program_pin), fs::remove_file(pin));
                object.map(name).context("the BPF object is out of date")?.pin(pin)?;
            }
            program::verify(object, "limiter")?.pin(&program_pin)?;
        }
        let (id, program) = (ProgramInfo::from_pin(&program_pin)?.id(), sys::open_pinned(&program_pin)?);
        let tc_pin = pins.join(TC_SLOT_PIN);
        if !tc_pin.exists() {
            maps::create::<u32, u32>("limiter_tc", BPF_MAP_TYPE_PROG_ARRAY, 1, 0)?.pin(&tc_pin)?;
        }
        let (slot, tc_slot) = (MapData::from_pin(slot_pin)?, MapData::from_pin(tc_pin)?);
        Ok(Self { id, program, slot, tc_slot, specialised: Slot::new(MapData::from_pin(specialised_pin)?) })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.program.as_fd()
    }

    /// Gives the id of the program in the slot.
    pub fn pipeline(&self) -> Option<u32> {
        sys::program_in(self.slot.fd().as_fd()).ok()
    }

    /// Turns the packets of every interface to a pipeline, in one step for each kind of hook.
    pub fn set(&mut self, xdp: BorrowedFd, tc: Option<BorrowedFd>) -> Result<()> {
        let put = |slot: &MapData, program| {
            sys::put_program(slot.fd().as_fd(), program).context("the kernel refused to switch to the new program")
        };
        self.specialised.clear();
        // XDP may leave packets to tc, so that is there first and goes last.
        tc.map(|tc| put(&self.tc_slot, Some(tc))).transpose()?;
        put(&self.slot, Some(xdp))?;
        if tc.is_none() {
            // It fails if it is empty already.
            _ = put(&self.tc_slot, None);
        }
        Ok(())
    }
}
