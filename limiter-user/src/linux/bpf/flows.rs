//! The tracker's map. It is pinned by itself, since the hooks write it whichever policy is in force.

use std::{fs, path::Path};

use anyhow::Result;
use aya::maps::MapData;
use limiter_ebpf::algorithms::tracker::Tracker;

use super::maps::{self, Mapped};
use crate::types::random;

/// The number goes up with any change to [`Tracker`].
const PIN: &str = "flows-v1";

pub struct FlowMap {
    pub map: MapData,
    memory: Mapped<Tracker>,
    /// No hook has written it yet.
    pub is_new: bool,
}

impl FlowMap {
    pub fn open(pins: &Path) -> Result<Self> {
        let fits = |map: &MapData| map.info().is_ok_and(|info| info.value_size() as usize == size_of::<Tracker>());
        if let Some(map) = MapData::from_pin(pins.join(PIN)).ok().filter(fits) {
            return Ok(Self { memory: Mapped::new(&map)?, map, is_new: false });
        }
        let map = maps::direct::<Tracker>("limiter_flows", 1)?;
        let flows = Self { memory: Mapped::new(&map)?, map, is_new: true };
        flows.tracker().initialise(random::secret());
        _ = fs::remove_file(pins.join(PIN));
        flows.map.pin(pins.join(PIN))?;
        Ok(flows)
    }

    pub fn tracker(&self) -> &Tracker {
        &self.memory[0]
    }
}
