use crate::config::edit::{self, Keys};

const FILE: &str = "\
# My limits.

# Queries.
[[rule]]
name = \"dns\"
rate  = \"1000/s\"  # measured in May
burst = 100

[[rule]]
name = \"web\"
rate = \"5/s\"
";

/// `FILE` after `set NAME` with these flags, or with none after `unset NAME`.
fn edited(text: &str, name: &str, flags: &[(&str, &str)]) -> String {
    let mut document = text.parse().unwrap();
    let keys = Keys(flags.iter().map(|(key, value)| (key.to_string(), vec![value.to_string()])).collect());
    let old = edit::rule(&mut document, name);
    let new = (!flags.is_empty()).then(|| keys.over(name, old.as_ref()));
    edit::change(&mut document, name, old.as_ref(), new.as_ref());
    document.to_string()
}

#[test]
fn a_change_touches_only_its_own_value() {
    assert_eq!(edited(FILE, "dns", &[("rate", "7/s")]), FILE.replace("1000/s", "7/s"));
    assert_eq!(edited(FILE, "dns", &[("burst", "")]), FILE.replace("burst = 100\n", ""));
}

#[test]
fn a_new_rule_goes_at_the_end() {
    let added = "\n[[rule]]\nname = \"ssh\"\nrate = \"1/s\"\nban = { after = 9, for = \"1h\" }\n";
    assert_eq!(edited(FILE, "ssh", &[("rate", "1/s"), ("ban", "after=9, for=1h")]), FILE.to_owned() + added);
}

#[test]
fn a_removed_rule_takes_its_own_comment_and_no_other() {
    assert_eq!(edited(FILE, "dns", &[]), "# My limits.\n\n[[rule]]\nname = \"web\"\nrate = \"5/s\"\n");
}

#[test]
fn a_new_algorithm_drops_the_settings_that_it_has_no_use_for() {
    let text = edited(FILE, "dns", &[("algorithm", "sliding-window")]);
    assert_eq!(text, FILE.replace("burst = 100", "algorithm = \"sliding-window\""));
}

#[test]
fn rules_that_are_written_inline_can_be_changed() {
    for text in [
        "rule = [{ name = 'a', rate = '1/s' }]\nallow = '10.0.0.1'",
        "allow = '10.0.0.1'\n[rule]\nname = 'a'\nrate = '1/s'",
    ] {
        let config = crate::config::Config::parse(&edited(text, "a", &[("rate", "2/s")])).unwrap();
        assert_eq!((config.rules.len(), config.rules[0].limit.rate.count, config.allow.len()), (1, 2, 1));
    }
}

#[test]
fn rules_that_are_written_inline_stay_so_with_their_comments() {
    let text = "rule = [\n  { name = 'a', rate = '1/s' },  # first\n  { name = 'b', rate = '1/s' },\n]\n";
    assert_eq!(edited(text, "b", &[("rate", "2/s")]), text.replace("'b', rate = '1/s'", "'b', rate = \"2/s\""));
    assert_eq!(edited(text, "a", &[("rate", "1/s")]), text);
}

#[test]
fn other_lines_keep_their_line_ends() {
    let text = "# one\r\n[[rule]]\nname = 'a'\r\nrate = '1/s'\r\n\n# last";
    let saved = edit::with_line_ends_of(text, &edited(text, "a", &[("rate", "2/s")]));
    assert_eq!(saved, text.replace("'1/s'", "\"2/s\""));
}

#[test]
fn an_exception_can_be_typed_as_a_flag_in_several_ways() {
    let saved = |key: &str, values: &[&str]| {
        let keys = Keys(vec![(key.into(), values.iter().map(|&value| value.into()).collect())]);
        keys.over("a", None)[key].to_string()
    };
    let expected = r#"[{ match = "tcp/80,443", source_port = "<=1023" }]"#;
    for text in [
        "match=tcp/80,443,source_port=<=1023",
        "tcp/80,443 source-port=<=1023",
        &expected[1..expected.len() - 1],
        expected,
    ] {
        assert_eq!(saved("unless", &[text]), expected, "{text}");
    }
    assert_eq!(saved("unless", &["icmp", "fragment=true"]), r#"[{ match = "icmp" }, { fragment = true }]"#);
    assert_eq!(saved("payload", &["0054"]), r#""0054""#);
}
