//! The output of `ipset save`.

use super::{
    Fault, Reading,
    cell::{self, family_stem},
};
use crate::types::{addresses::AddressRange, text::quoted};

/// The options of a member that say nothing about what is blocked.
const IGNORED: [&str; 5] = ["packets", "bytes", "skbmark", "skbprio", "skbqueue"];

#[derive(Default)]
struct IpSet<'a> {
    name: &'a str,
    /// What its members have unless they say otherwise.
    timeout: u32,
    netmask: Option<&'a str>,
}

pub struct IpSetMember<'a> {
    pub line: usize,
    pub set: &'a str,
    pub range: AddressRange,
    pub comment: &'a str,
    pub timeout: u32,
    /// It takes its addresses out of the wider members.
    pub nomatch: bool,
}

#[derive(Default)]
pub struct Dump<'a> {
    sets: Vec<IpSet<'a>>,
    pub members: Vec<IpSetMember<'a>>,
}

fn seconds(word: Option<&str>) -> Result<u32, String> {
    word.and_then(|word| word.parse().ok()).ok_or_else(|| "`timeout` needs a number of seconds".into())
}

impl<'a> Dump<'a> {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Gives `None` for a line that is not ipset's.
    pub fn line(&mut self, number: usize, line: &'a str, chosen: Option<&str>) -> Option<Result<(), String>> {
        let (verb, rest) = line.split_once(char::is_whitespace).filter(|_| line.starts_with(['a', 'c', 'f']))?;
        let (rest, comment) = rest.split_once(" comment \"").unwrap_or((rest, ""));
        let (comment, after) = comment.split_once('"').unwrap_or((comment, ""));
        let mut words = rest.split_whitespace().chain(after.split_whitespace());
        let name = words.next()?;
        match verb {
            "create" if rest.contains(':') => Some(self.create(name, &words.collect::<Vec<_>>())),
            "flush" if words.next().is_none() && !cell::is_address_like(name) => Some(Ok(())),
            "add" if chosen.is_some_and(|chosen| chosen != name) => Some(Ok(())),
            "add" => Some(self.add(number, name, comment, words)),
            _ => None,
        }
    }

    fn create(&mut self, name: &'a str, words: &[&'a str]) -> Result<(), String> {
        let option = |key| words.iter().position(|word| *word == key).map(|place| words.get(place + 1).copied());
        let timeout = option("timeout").map_or(Ok(0), seconds)?;
        self.sets.push(IpSet { name, timeout, netmask: option("netmask").flatten() });
        Ok(())
    }

    fn add(
        &mut self,
        line: usize,
        set: &'a str,
        comment: &'a str,
        mut words: impl Iterator<Item = &'a str>,
    ) -> Result<(), String> {
        let known = self.sets.iter().rev().find(|known| known.name == set);
        let entry = words.next().ok_or("`add` needs a set and an address")?;
        if entry.contains(',') {
            return Err(format!("{} has a port or the like, and a block would cover the whole address", quoted(entry)));
        }
        let range = match known.and_then(|set| set.netmask).filter(|_| !entry.contains(['/', '-'])) {
            Some(mask) => cell::parse(&format!("{entry}/{mask}"))?,
            None => cell::parse(entry)?,
        };
        let mut member =
            IpSetMember { line, set, range, comment, timeout: known.map_or(0, |set| set.timeout), nomatch: false };
        while let Some(word) = words.next() {
            match word {
                "timeout" => member.timeout = seconds(words.next())?,
                "nomatch" => member.nomatch = true,
                "-exist" | "-!" => {}
                "comment" => member.comment = words.next().unwrap_or(""),
                _ if IGNORED.contains(&word) => _ = words.next(),
                _ => return Err(format!("{} is not an option of an ipset member", quoted(word))),
            }
        }
        self.members.push(member);
        Ok(())
    }

    /// Adds the members to the list. Gives a fault if the set that it names has not turned up.
    pub fn finish(self, Reading { list, selection, .. }: &mut Reading) -> Result<Option<Fault>, Fault> {
        self.require_one_list()?;
        if let Some(member) = self.members.first().filter(|_| selection.picks_rows()) {
            return Err((member.line, format!("a set has no columns, so no entry has {selection}")));
        }
        let is_absent = |name: &&String| self.is_empty() && self.sets.iter().all(|set| set.name != *name);
        if let Some(name) = selection.ipset.as_ref().filter(is_absent) {
            return Ok(Some((1, format!("it has no set {}", quoted(name)))));
        }
        let mut holes: Vec<_> =
            self.members.iter().filter(|member| member.nomatch).map(|member| member.range).collect();
        holes.sort_unstable();
        for IpSetMember { line, range, comment, timeout, .. } in self.members.iter().filter(|member| !member.nomatch) {
            let from = holes.partition_point(|hole| (hole.family, hole.first) < (range.family, range.first));
            // The most specific member decides, so only the holes inside this one count.
            let inside =
                holes[from..].iter().take_while(|hole| hole.overlaps(range)).filter(|hole| range.contains(hole));
            for part in range.without(inside) {
                list.add(*line, part, comment, *timeout).map_err(|why| (*line, why))?;
            }
        }
        Ok(None)
    }

    /// A set has one family, so a list is one set, or two such as `bad` and `bad6`. Others may be allowlists.
    fn require_one_list(&self) -> Result<(), Fault> {
        let mut sets: Vec<&IpSetMember> = Vec::new();
        for member in &self.members {
            if sets.len() < 10 && sets.iter().all(|first| first.set != member.set) {
                sets.push(member);
            }
        }
        match sets[..] {
            [] | [_] => Ok(()),
            [one, other]
                if one.range.family != other.range.family && family_stem(one.set) == family_stem(other.set) =>
            {
                Ok(())
            }
            [first, second, ..] => {
                let names: Vec<_> = sets.iter().map(|member| quoted(member.set)).collect();
                let fix = format!("save just one, or name it in a [[list]], as with `ipset = {}`", quoted(first.set));
                Err((
                    second.line,
                    format!("it holds the sets {}, which may have different uses; {fix}", names.join(", ")),
                ))
            }
        }
    }
}
