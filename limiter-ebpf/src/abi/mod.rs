//! The values of the maps.

pub mod counters;
pub mod dependency;
pub mod direct_maps;
pub mod gate;
pub mod policy;
pub mod sample;
pub mod settings;
