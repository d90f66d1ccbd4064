//! The `tcp_flags` key.

use std::fmt;

use crate::{
    config::{
        Problem, key,
        section::{Section, keyword, several},
    },
    types::Parsed,
};

const NAMES: [(&str, u8); 8] =
    [("fin", 1), ("syn", 2), ("rst", 4), ("psh", 8), ("ack", 16), ("urg", 32), ("ece", 64), ("cwr", 128)];
/// `none` is about the six flags of RFC 793. The other two belong to congestion control.
const CLASSIC: u8 = 63;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpFlags {
    pub set: u8,
    pub clear: u8,
}

impl TcpFlags {
    pub(super) fn read(section: &Section) -> Result<Option<Self>, Problem> {
        let flags = section.some(key::TCP_FLAGS, |text| several(Self::parse)(&text.replace("! ", "!")))?;
        let all = flags.into_iter().reduce(|all, next| Self { set: all.set | next.set, clear: all.clear | next.clear });
        match NAMES.iter().find(|(_, bit)| all.is_some_and(|all| all.set & all.clear & bit != 0)) {
            Some((name, _)) => Err(section.problem(key::TCP_FLAGS, format!("{name} cannot be both set and clear"))),
            None => Ok(all),
        }
    }

    fn parse(word: &str) -> Parsed<Self> {
        Ok(match word.strip_prefix('!') {
            Some(name) => Self { set: 0, clear: keyword(&NAMES)(name)? },
            None if word.eq_ignore_ascii_case("none") => Self { set: 0, clear: CLASSIC },
            None => Self { set: keyword(&NAMES)(word)?, clear: 0 },
        })
    }

    pub fn hold(self, flags: u8) -> bool {
        flags & (self.set | self.clear) == self.set
    }
}

impl fmt::Display for TcpFlags {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let named = |sign: &'static str, bits: u8| {
            NAMES.iter().filter(move |(_, bit)| bits & bit != 0).map(move |(name, _)| format!("{sign}{name}"))
        };
        Vec::from_iter(named("", self.set).chain(named("!", self.clear))).join(",").fmt(formatter)
    }
}
