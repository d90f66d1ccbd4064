//! Reads the one fact in an object's BTF that aya keeps to itself.

use std::collections::HashMap;

use aya_obj::btf::BtfKind;

/// Gives the number of parameters of each function, by the id of its type. The kernel has accepted `btf`.
pub fn parameter_counts(btf: &[u8]) -> HashMap<u32, usize> {
    let words = Vec::from_iter(btf.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word) as usize));
    let (mut at, end) = ((words[1] + words[2]) / 4, (words[1] + words[2] + words[3]) / 4);
    // Each type has a name, its kind with a count, and a size or another type. What follows depends on the kind.
    let mut types = Vec::new();
    while at < end {
        let (kind, count) = (BtfKind::try_from((words[at + 1] >> 24 & 31) as u32).ok(), words[at + 1] & 0xffff);
        types.push((kind, count, words[at + 2]));
        at += 3 + match kind {
            Some(BtfKind::Int | BtfKind::Var | BtfKind::DeclTag) => 1,
            Some(BtfKind::Array) => 3,
            Some(BtfKind::Enum | BtfKind::FuncProto) => 2 * count,
            Some(BtfKind::Struct | BtfKind::Union | BtfKind::DataSec | BtfKind::Enum64) => 3 * count,
            _ => 0,
        };
    }
    let functions = (1..).zip(&types).filter(|(_, (kind, ..))| *kind == Some(BtfKind::Func));
    functions.map(|(id, &(_, _, prototype))| (id, types[prototype - 1].1)).collect()
}
