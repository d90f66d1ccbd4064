//! The stages of the pipeline.

pub mod bans;
pub mod classify;
pub mod exemptions;
pub mod limits;
pub mod lists;
pub mod services;
