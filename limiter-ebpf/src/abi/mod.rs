//! The values of the maps. The daemon and the program share these types, so neither has an offset of its own.

pub mod bans;
pub mod classifier;
pub mod counters;
pub mod dependency;
pub mod direct_maps;
pub mod features;
pub mod gate;
pub mod meter;
pub mod migration;
pub mod policy;
pub mod rule;
pub mod sample;
pub mod settings;
pub mod specialisation;
pub mod state;
pub mod verdict;
