//! Writes small databases in MaxMind's format, with IPv4 at `::/96` and its usual alias at `::ffff:0:0/96`.

use limiter::types::addresses::AddressRange;
use limiter_ebpf::net::address::Family;

#[derive(Clone, Copy)]
enum Child {
    Empty,
    Node(usize),
    Data(usize),
}

/// A value's first byte has its type in the top three bits, and its size below.
fn text(text: &str) -> Vec<u8> {
    assert!(text.len() < 29);
    [&[2 << 5 | text.len() as u8], text.as_bytes()].concat()
}

fn number(kind: u8, bytes: &[u8]) -> Vec<u8> {
    [&[kind << 5 | bytes.len() as u8], bytes].concat()
}

fn map(fields: &[(&str, Vec<u8>)]) -> Vec<u8> {
    let pairs = fields.iter().flat_map(|(key, value)| [text(key), value.clone()].concat());
    std::iter::once(7 << 5 | fields.len() as u8).chain(pairs).collect()
}

/// Gives the node at the end of a path, which is made if need be.
fn descend(nodes: &mut Vec<[Child; 2]>, bits: u128, length: u32) -> usize {
    (0..length).fold(0, |node, depth| {
        let (side, next) = ((bits >> (127 - depth) & 1) as usize, nodes.len());
        if let Child::Node(known) = nodes[node][side] {
            return known;
        }
        nodes.push([Child::Empty; 2]);
        nodes[node][side] = Child::Node(next);
        next
    })
}

/// Each network has its country and its AS number, and lies inside no other.
pub fn build(networks: &[(&str, &str, u32)]) -> Vec<u8> {
    let (mut nodes, mut data) = (vec![[Child::Empty; 2]], Vec::new());
    let set = |nodes: &mut Vec<_>, bits: u128, length: u32, child| {
        let parent = descend(nodes, bits, length - 1);
        nodes[parent][(bits >> (128 - length) & 1) as usize] = child;
    };
    let ipv4 = descend(&mut nodes, 0, 96);
    set(&mut nodes, 0xffff << 32, 96, Child::Node(ipv4));
    for &(network, country, asn) in networks {
        let range: AddressRange = network.parse().expect("a prefix");
        let shift = if range.family == Family::V4 { 96 } else { 0 };
        set(
            &mut nodes,
            range.first.bits() >> shift,
            u32::from(range.length().expect("a prefix")) + shift,
            Child::Data(data.len()),
        );
        let country = map(&[("iso_code", text(country))]);
        data.extend(map(&[("country", country), ("autonomous_system_number", number(6, &asn.to_be_bytes()))]));
    }

    let record = |child: &Child| match *child {
        Child::Node(node) => node,
        Child::Empty => nodes.len(),
        Child::Data(offset) => nodes.len() + 16 + offset,
    };
    let tree: Vec<_> = nodes.iter().flatten().flat_map(|child| (record(child) as u32).to_be_bytes()).collect();
    // The types past seven follow in a byte of their own: 64 bits are 9, and an array is 11.
    let metadata = map(&[
        ("node_count", number(6, &(nodes.len() as u32).to_be_bytes())),
        ("record_size", number(5, &[32])),
        ("ip_version", number(5, &[6])),
        ("binary_format_major_version", number(5, &[2])),
        ("binary_format_minor_version", number(5, &[])),
        ("database_type", text("Test")),
        ("description", map(&[])),
        ("languages", vec![0, 11 - 7]),
        ("build_epoch", vec![1, 9 - 7, 1]),
    ]);
    [&tree[..], &[0; 16], &data, b"\xab\xcd\xefMaxMind.com", &metadata].concat()
}
