//! Frames and packets.

pub mod address;
pub mod frame;
pub mod packet;
pub mod parse;
pub mod reset;
