//! The real binary, across a veth between two network namespaces. These tests need root.

mod harness;
