//! A fleet's logic, on a set clock.

mod model;
mod shares;
