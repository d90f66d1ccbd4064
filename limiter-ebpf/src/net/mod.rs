//! Frames, the packets in them, and the answers that are written over them.

pub mod address;
pub mod answer;
pub mod flow;
pub mod frame;
pub mod packet;
pub mod parse;
pub mod tunnel;
