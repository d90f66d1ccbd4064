//! Every key of the configuration, declared once. A rule's keys are also flags of `run` and `set`, and bring their
//! help.

/// A rule's key as a flag. The flag has a hyphen for each underscore.
pub struct Flag {
    pub key: &'static str,
    /// What the help calls its value.
    pub value: &'static str,
    pub repeats: bool,
    pub help: &'static str,
}

macro_rules! keys {
    ($($name:ident = $key:literal,)*) => {
        $(pub const $name: &str = $key;)*
    };
}

macro_rules! rule_keys {
    ($($name:ident = $key:literal, $value:literal, repeats: $repeats:literal, $help:literal;)*) => {
        keys! { $($name = $key,)* }
        pub const FLAGS: &[Flag] = &[$(Flag { key: $key, value: $value, repeats: $repeats, help: $help }),*];
        pub const OF_RULE: &[&str] = &[NAME, $($name),*];
    };
}

rule_keys! {
    MATCH = "match", "TRAFFIC", repeats: true,
        "udp/53, tcp/80,443, udp/27000-27100, tcp, icmp or ip/47 [default: all IP traffic]";
    FROM = "from", "ADDR", repeats: true,
        "Only these sources; @NAME stands for a list";
    TO = "to", "ADDR", repeats: true,
        "Only these destinations";
    EXCEPT = "except", "ADDR", repeats: true,
        "Not these sources";
    SOURCE_PORT = "source_port", "PORTS", repeats: true,
        "The TCP or UDP source port: 123, or 1024-65535";
    LENGTH = "length", "BYTES", repeats: true,
        "The IP length: 60, 1000-1500 or '<=60'";
    TTL = "ttl", "HOPS", repeats: true,
        "The time to live, or the hop limit: 64, or 1-9";
    TCP_FLAGS = "tcp_flags", "FLAGS", repeats: true,
        "The TCP flags that are set, and with ! those that are clear: 'ack,!syn'";
    ICMP_TYPE = "icmp_type", "TYPE", repeats: true,
        "The ICMP type, by name or number: echo-request";
    FRAGMENT = "fragment", "BOOL", repeats: false,
        "Whether it is part of a fragmented datagram";
    PAYLOAD = "payload", "HEX", repeats: false,
        "Bytes of the TCP or UDP payload, with ?? for any: 'ff ff ff ff 54'";
    PAYLOAD_OFFSET = "payload_offset", "BYTES", repeats: false,
        "Where in the payload those bytes start [default: 0]";
    STATE = "state", "STATE", repeats: true,
        "The state of its flow: new, established or invalid";
    UNLESS = "unless", "CONDITIONS", repeats: true,
        "Not the packets that meet all of these: match=tcp/22,from=@home";
    REPLIES = "replies", "BOOL", repeats: false,
        "Whether it also limits replies to what this host has started [default: false]";
    RATE = "rate", "RATE", repeats: false,
        "1000/s, 100/min, 5/10s, 10Mbit/s or 1MB/s; 0/s drops all that matches";
    ALGORITHM = "algorithm", "NAME", repeats: false,
        "token-bucket (the default), sliding-window, fixed-window or leaky-bucket";
    BURST = "burst", "N", repeats: false,
        "The size of a bucket [default: the count in the rate]";
    CELLS = "cells", "N", repeats: false,
        "The parts of a sliding window [default: 10]";
    PER = "per", "KEY", repeats: true,
        "source (the default), subnet, destination, port, source_port, several of those, or total";
    IPV4_PREFIX = "ipv4_prefix", "BITS", repeats: false,
        "What counts as one IPv4 source [default: 32; 24 for a subnet]";
    IPV6_PREFIX = "ipv6_prefix", "BITS", repeats: false,
        "What counts as one IPv6 source [default: 64; 48 for a subnet]";
    COUNT = "count", "WHAT", repeats: false,
        "packets (the default), or connections: TCP handshakes, and the packets of new UDP flows";
    ACTION = "action", "ACTION", repeats: false,
        "drop (the default), reject: reset a SYN, challenge: a SYN cookie or a truncated DNS answer, delay: queue, or \
         observe: count and pass";
    MAX_DELAY = "max_delay", "DURATION", repeats: false,
        "With delay: the longest that a packet waits [default: 500ms]";
    SHED = "shed", "HOW", repeats: false,
        "When a shared limit is full: fair (the default) or random";
    WARMUP = "warmup", "DURATION", repeats: false,
        "The time to reach the full rate after a quiet spell";
    COLD_FACTOR = "cold_factor", "N", repeats: false,
        "The cold rate is the rate divided by this [default: 3]";
    CLOCK = "clock", "CLOCK", repeats: false,
        "auto (the default), or fine: nanoseconds, where auto would count in ticks";
    SCOPE = "scope", "SCOPE", repeats: false,
        "host (the default), or fleet: all hosts hold the limit together";
    BAN = "ban", "TERMS", repeats: false,
        "Ban those who stay over the limit: after=5000,within=10s,for=1min,max=1h";
}

keys! {
    VERSION = "version",
    INTERFACES = "interfaces",
    INCLUDE = "include",
    LIST = "list",
    FILE = "file",
    REFRESH = "refresh",
    COUNTRY = "country",
    ASN = "asn",
    COLUMN = "column",
    IPSET = "ipset",
    WHERE = "where",
    MEMORY = "memory",
    METRICS = "metrics",
    ALLOW = "allow",
    BLOCK = "block",
    ALLOW_FILES = "allow_files",
    BLOCK_FILES = "block_files",
    MAX_COVERAGE = "max_coverage",
    MANAGEMENT = "management",
    TUNNEL_PEERS = "tunnel_peers",
    RULE = "rule",
    SERVICE = "service",
    DEPENDENCY = "dependency",
    DEGRADE = "degrade",
    FLEET = "fleet",
    PROTECT = "protect",
    MODE = "mode",
    THRESHOLD = "threshold",
    AFTER = "after",
    WITHIN = "within",
    FOR = "for",
    MAX = "max",
    NAME = "name",
    PRIORITY = "priority",
    MAX_CONNECTIONS = "max_connections",
    MAX_CONNECTIONS_PER_SOURCE = "max_connections_per_source",
    CHECK = "check",
    BREAKER = "breaker",
    ADDRESSES = "addresses",
    FAILURES = "failures",
    SLOW = "slow",
    MIN_CALLS = "min_calls",
    WINDOW = "window",
    OPEN = "open",
    MAX_OPEN = "max_open",
    PROBES = "probes",
    URL = "url",
    EVERY = "every",
    TIMEOUT = "timeout",
    CPU = "cpu",
    LATENCY = "latency",
    PACKETS = "packets",
    HOST = "host",
    PASSWORD_FILE = "password_file",
    CA_FILE = "ca_file",
    CERT_FILE = "cert_file",
    KEY_FILE = "key_file",
}

pub const OF_FILE: &[&str] = &[
    VERSION,
    INTERFACES,
    INCLUDE,
    MEMORY,
    METRICS,
    ALLOW,
    BLOCK,
    ALLOW_FILES,
    BLOCK_FILES,
    MAX_COVERAGE,
    MANAGEMENT,
    TUNNEL_PEERS,
    LIST,
    RULE,
    SERVICE,
    DEPENDENCY,
    DEGRADE,
    FLEET,
    PROTECT,
];
pub const OF_INCLUDED: &[&str] = &[VERSION, LIST, RULE, SERVICE, DEPENDENCY];
/// The conditions on a packet's headers and payload, which `why` takes too.
pub const OF_CONDITIONS: &[&str] =
    &[SOURCE_PORT, LENGTH, TTL, TCP_FLAGS, ICMP_TYPE, FRAGMENT, PAYLOAD, PAYLOAD_OFFSET, STATE];
pub const OF_UNLESS: &[&str] = &[
    MATCH,
    FROM,
    TO,
    EXCEPT,
    SOURCE_PORT,
    LENGTH,
    TTL,
    TCP_FLAGS,
    ICMP_TYPE,
    FRAGMENT,
    PAYLOAD,
    PAYLOAD_OFFSET,
    STATE,
];
pub const OF_LIST: &[&str] =
    &[NAME, ADDRESSES, FILE, URL, CA_FILE, REFRESH, COUNTRY, ASN, COLUMN, IPSET, WHERE, MAX_COVERAGE];
pub const OF_BAN: &[&str] = &[AFTER, WITHIN, FOR, MAX];
pub const OF_SERVICE: &[&str] =
    &[NAME, MATCH, FROM, TO, EXCEPT, PRIORITY, MAX_CONNECTIONS, MAX_CONNECTIONS_PER_SOURCE, CHECK, BREAKER];
pub const OF_DEPENDENCY: &[&str] = &[NAME, ADDRESSES, CHECK, BREAKER];
pub const OF_BREAKER: &[&str] = &[FAILURES, SLOW, MIN_CALLS, WINDOW, OPEN, MAX_OPEN, PROBES];
pub const OF_CHECK: &[&str] = &[URL, EVERY, TIMEOUT];
pub const OF_DEGRADE: &[&str] = &[CPU, LATENCY, PACKETS];
pub const OF_PROTECT: &[&str] = &[MODE, THRESHOLD];
pub const OF_FLEET: &[&str] = &[URL, NAME, HOST, PASSWORD_FILE, CA_FILE, CERT_FILE, KEY_FILE];
/// A file for `fleet apply` has only these.
pub const OF_PUBLISHED: &[&str] = &[VERSION, RULE];
