//! The sets of nftables, as `nft list` prints them and as its scripts define them.

use super::{
    Fault, cell,
    ipset::{Dump, IpSetMember},
    lines,
};
use crate::types::text::quoted;

pub fn starts(line: &str) -> bool {
    let opens = ["table ", "set ", "define ", "add element ", "elements "].iter().any(|start| line.starts_with(start));
    opens && line.contains('{')
        || ["flush ruleset", "flush set ", "add table ", "add set "].iter().any(|start| line.starts_with(start))
}

/// Gives the words, the quoted texts and the signs `{`, `}` and `,`, each with its line.
fn tokens(text: &str, first: usize) -> impl Iterator<Item = (usize, &str)> {
    (first..).zip(lines::split(text)).flat_map(|(number, mut rest)| {
        std::iter::from_fn(move || {
            rest = rest.trim_start_matches(|c: char| c.is_whitespace() || ";=\\".contains(c));
            let length = match rest.chars().next().filter(|&first| first != '#')? {
                '{' | '}' | ',' => 1,
                '"' => rest[1..].find('"').map_or(rest.len(), |end| end + 2),
                _ => rest.find(|c: char| c.is_whitespace() || "{},;=#\"".contains(c)).unwrap_or(rest.len()),
            };
            let token;
            (token, rest) = rest.split_at(length);
            Some((number, token))
        })
    })
}

/// Adds the elements of the set that is `chosen`, or of all. Gives a fault if the text ends too soon.
pub fn read<'a>(
    text: &'a str,
    first: usize,
    chosen: Option<&str>,
    dump: &mut Dump<'a>,
) -> Result<Option<Fault>, Fault> {
    let (mut tokens, mut before, mut set) = (tokens(text, first), Vec::new(), "");
    let (mut depth, mut last) = (0usize, first);
    while let Some((number, token)) = tokens.next() {
        last = number;
        let name = match (token, &before[..]) {
            ("{", [.., "elements"]) => set,
            ("{", [.., "define", name] | [.., "element", _, name] | [.., "element", _, _, name]) => name,
            ("{", [.., name]) => {
                (set, depth) = (name, depth + 1);
                before.clear();
                continue;
            }
            ("}", _) => {
                depth = depth.saturating_sub(1);
                continue;
            }
            _ if chosen.is_none() && cell::is_address_like(token) => {
                return Err((number, format!("{} is in no set; name one with a list's `ipset`", quoted(token))));
            }
            _ => {
                before.push(token);
                continue;
            }
        };
        before.clear();
        if !elements(&mut tokens, name, chosen.is_none_or(|chosen| chosen == name), dump, &mut last)? {
            depth += 1;
        }
    }
    Ok((depth > 0).then(|| (last, "a brace is not closed, so it looks cut short".into())))
}

/// Reads up to the end of a set's elements, and says whether that came. A set of ports or the like is passed over.
fn elements<'a>(
    tokens: impl Iterator<Item = (usize, &'a str)>,
    set: &'a str,
    is_wanted: bool,
    dump: &mut Dump<'a>,
    last: &mut usize,
) -> Result<bool, Fault> {
    let (mut words, mut line, mut stray, mut has_addresses) = (Vec::new(), 0, None, false);
    for (number, token) in tokens {
        *last = number;
        if !matches!(token, "," | "}") {
            line = if words.is_empty() { number } else { line };
            words.push(token);
            continue;
        }
        if is_wanted && !words.is_empty() {
            has_addresses |= words.iter().any(|word| cell::is_address_like(word));
            match member(line, set, &words) {
                Ok(member) => dump.members.push(member),
                Err(why) => stray = stray.or(Some((line, why))),
            }
        }
        words.clear();
        if token == "}" {
            return stray.filter(|_| has_addresses).map_or(Ok(true), Err);
        }
    }
    Ok(false)
}

fn member<'a>(line: usize, set: &'a str, words: &[&'a str]) -> Result<IpSetMember<'a>, String> {
    let (range, mut rest) = match words {
        [first, "-", last, rest @ ..] => (cell::parse(&format!("{first}-{last}"))?, rest),
        _ => (cell::parse(words[0])?, &words[1..]),
    };
    let mut member = IpSetMember { line, set, range, comment: "", timeout: 0, nomatch: false };
    loop {
        rest = match rest {
            [] => return Ok(member),
            // `expires` comes second, and is what is left.
            ["timeout" | "expires", time, rest @ ..] => {
                let time = humantime::parse_duration(time).map_err(|_| format!("{} is not a time", quoted(time)))?;
                member.timeout = u32::try_from(time.as_secs()).unwrap_or(u32::MAX).max(1);
                rest
            }
            ["comment", text, rest @ ..] => {
                member.comment = text.trim_matches('"');
                rest
            }
            ["counter", rest @ ..] | ["packets" | "bytes", _, rest @ ..] => rest,
            [other, ..] => {
                return Err(format!("{range} comes with {}, and a list holds addresses alone", quoted(other)));
            }
        }
    }
}
