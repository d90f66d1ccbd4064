use std::{fs, path::Path};

use crate::lists::{
    entries::Kind,
    stored::{Change, Store, WallTime},
};

use crate::testing::source;

fn block(n: u32) -> Change {
    Change::Add {
        kind: Kind::Block,
        ranges: vec![source(n).into()],
        until: None,
        reason: None,
        forced: false,
        owner: Default::default(),
    }
}

fn open(folder: &Path) -> (Store, Vec<Change>) {
    let mut changes = Vec::new();
    (Store::open(folder, |change| changes.push(change)).unwrap(), changes)
}

#[test]
fn a_crash_at_any_byte_loses_nothing_that_was_acknowledged() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut store) = (folder.path().join("store.jsonl"), open(folder.path()).0);
    store.commit(&[block(1)]).unwrap();
    let acknowledged = fs::read(&path).unwrap().len();
    store.commit(&[block(2)]).unwrap();
    let whole = fs::read(&path).unwrap();
    for length in acknowledged..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        open(folder.path()).0.append(&[block(3)]).unwrap();
        assert_eq!(open(folder.path()).1, [block(1), block(3)]);
    }
}

/// Every later release must open this.
#[test]
fn format_1_opens_whole() {
    let text = r#"{"version":1}
{"add":{"kind":"allow","ranges":["10.0.0.0/8","2001:db8::1-2001:db8::9"],"until":1800000000000,"reason":"office","forced":false}}
{"ban":{"range":"192.0.2.7","rule":"dns","length_ms":60000,"until":1800000000000,"forgotten":1800000120000}}
{"remove":{"kind":"block","ranges":[],"pardons":["192.0.2.7"]}}
{"lists":["/etc/limiter/drop.txt"]}
"#;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("store.jsonl"), text).unwrap();
    let (mut store, changes) = open(folder.path());
    assert!(matches!(
        changes[..],
        [Change::Add { until: Some(WallTime(1_800_000_000_000)), .. }, _, _, Change::Lists(_)]
    ));
    store.rewrite(changes).unwrap();
    let rewritten = fs::read_to_string(folder.path().join("store.jsonl")).unwrap();
    assert!(
        rewritten.starts_with(r#"{"version":1,"#) && rewritten.lines().skip(1).eq(text.lines().skip(1)),
        "{rewritten}"
    );
}

#[test]
fn a_damaged_line_costs_only_itself_and_a_later_format_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store.jsonl");
    open(folder.path()).0.commit(&[block(1), block(2), block(3)]).unwrap();
    let damaged = fs::read_to_string(&path).unwrap().replace(&source(2).to_string(), "\0\0");
    fs::write(&path, &damaged).unwrap();
    assert_eq!(open(folder.path()).1, [block(1), block(3)]);
    assert_eq!(fs::read_to_string(path.with_extension("damaged")).unwrap(), damaged);

    fs::write(&path, "{\"version\":2}\n").unwrap();
    assert!(<Store>::open(folder.path(), drop).unwrap_err().to_string().contains("upgrade"));
}
