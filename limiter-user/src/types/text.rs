//! Text for people.

use std::time::Duration;

/// They give a direction to the text beside them, and come along unseen when right-to-left text is pasted.
const DIRECTION_MARKS: [char; 3] = ['\u{61c}', '\u{200e}', '\u{200f}'];

/// Gives a name without what cannot be seen of it.
pub fn bare(name: &str) -> String {
    name.replace(DIRECTION_MARKS, "").trim().into()
}

/// Says whether a character could move a terminal's cursor, start a line in a log, or reorder what is shown.
pub fn is_disruptive(character: char) -> bool {
    character.is_control()
        || DIRECTION_MARKS.contains(&character)
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Gives `text` with every disruptive character but the line feed replaced.
pub fn printable(text: &str) -> String {
    let shown = |character| match character {
        '\t' => ' ',
        _ if character != '\n' && is_disruptive(character) => char::REPLACEMENT_CHARACTER,
        _ => character,
    };
    text.chars().map(shown).collect()
}

/// Works like [`printable`], and every further line is indented, so that none can pass for a message of its own.
pub fn message(text: &str) -> String {
    printable(text).replace("\n ", "\n").replace('\n', "\n ")
}

/// Gives `json` with every disruptive character escaped. Those that JSON itself allows can only stand inside its
/// strings.
pub fn printable_json(json: String) -> String {
    if !json.contains(is_disruptive) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match is_disruptive(character) {
            true => escaped += &format!("\\u{:04x}", u32::from(character)),
            false => escaped.push(character),
        }
    }
    escaped
}

/// Users' text inside a message: in quotes, escaped, and cut short.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Gives the nearest of `known` to a word that is none of them.
pub fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word: String = word.to_lowercase().chars().take(80).collect();
    let likeness = |known| strsim::jaro_winkler(&word, known) + strsim::normalized_damerau_levenshtein(&word, known);
    known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

/// Writes `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Writes the first few items, and how many more there are: `a,b +3`.
pub fn some<T: ToString>(items: &[T], shown: usize) -> String {
    let list = items.iter().take(shown).map(T::to_string).collect::<Vec<_>>().join(",");
    if items.len() > shown { format!("{list} +{}", items.len() - shown) } else { list }
}

/// Writes `1 rule` or `2 rules`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count as u64), if count == 1 { "" } else { "s" })
}

/// Writes `1234567` as `1.23M`.
pub fn short(number: u64) -> String {
    let mut value = number as f64;
    for suffix in ["", "k", "M", "G", "T", "P"] {
        if value < 999.5 {
            let decimals = if suffix.is_empty() { 0 } else { usize::from(value < 99.95) + usize::from(value < 9.995) };
            return format!("{value:.decimals$}{suffix}");
        }
        value /= 1000.0;
    }
    format!("{value:.1}E")
}

/// Gives a duration, rounded up to whole seconds.
pub fn seconds(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs_f64().ceil() as u64)).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_at_a_glance() {
        assert_eq!([0, 999, 1000, 1_234_567].map(grouped), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([999, 1000, 12_345, 999_499, 999_500].map(short), ["999", "1.00k", "12.3k", "999k", "1.00M"]);
    }

    #[test]
    fn escapes_do_not_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2J\u{202e}\nb"), "a\u{fffd}[2J\u{fffd}\nb");
        assert_eq!(message("a\nerror: b\n  fix: c"), "a\n error: b\n  fix: c");
        assert_eq!(printable_json("\"é\x7f\u{9b}\u{200f}\"".into()), r#""é\u007f\u009b\u200f""#);
        assert_eq!(quoted("a\n\x1b"), r#""a\n\u{1b}""#);
    }
}
