//! Mistakes on the command line and in the configuration, and `init`.

use std::fs::File;

use crate::folder::{Folder, SCHEMA, assert_has};

#[test]
fn bad_usage_exits_2_and_says_what_is_wanted() {
    let folder = Folder::with_sites();
    folder.run("certs", 0);
    for (line, hint) in [
        ("", "Usage"),
        ("stats", "status"),
        ("node n3", "The nodes are: n1, n2"),
        ("pause apply esat", "did you mean `east`?"),
        ("pause link east east", "two sites"),
        ("check --site nowhere", "The sites are: east, west"),
        ("wait --timeout soon", "such as 500ms"),
        ("errors show 7", "SITE/ORIGIN/CLOCK"),
        ("errors retry", "<ID>"),
        ("conflicts show east", "SITE/NUMBER"),
        ("conflicts purge --older-than 1d", "--yes"),
        ("trail dump --since yesterday", "such as 10m"),
        ("certs --out here", "--node"),
        ("uninstall wets", "did you mean `west`?"),
        ("uninstall oracle://db", "postgres://"),
    ] {
        assert_has(&folder.run(line, 2).err, &[hint]);
    }
}

#[test]
fn a_missing_or_wrong_configuration_exits_2() {
    let folder = Folder::empty();
    assert_has(&folder.run("status", 2).err, &["cluster.toml", "toklat init"]);
    folder.write("other.toml", "nmae = 'shop'");
    assert_has(&folder.run("--config other.toml check", 2).err, &["other.toml:1"]);
    let by_variable = folder.command("wait").env("TOKLAT_CONFIG", "other.toml").output().unwrap();
    assert_has(&String::from_utf8_lossy(&by_variable.stderr), &["other.toml:1"]);
    assert_has(&Folder::with_sites().run("status", 2).err, &["toklat certs"]);
}

#[test]
fn with_no_node_running_the_answer_is_no() {
    let folder = Folder::with_sites();
    folder.run("certs", 0);
    assert_eq!(folder.run("errors list", 1).err.matches("no node answers").count(), 1);
    assert_has(&folder.run("wait --timeout 200ms", 1).err, &["timed out waiting for the cluster"]);
    assert_has(&folder.run("trail dump --node n1", 1).err, &["has not run on this host"]);
}

#[test]
fn a_closed_pipe_is_no_failure_but_a_full_disk_is() {
    let folder = Folder::with_sites();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let piped = folder.command("certs").stdout(writer).output().unwrap();
    assert_eq!((piped.status.code(), &*piped.stderr), (Some(0), &b""[..]));
    assert!(folder.path("tls/operator.crt").exists());

    if cfg!(target_os = "linux") {
        let full = File::options().write(true).open("/dev/full").unwrap();
        assert_eq!(folder.command("certs").stdout(full).output().unwrap().status.code(), Some(1));
    }
}

#[test]
fn init_never_overwrites_and_keeps_a_password_private() {
    let folder = Folder::empty();
    folder.run("init sqlite:a.db nonsense", 2);
    assert_eq!(folder.names_in("."), [""; 0]);

    let printed = folder.run("init postgres://toklat:s3cret@127.0.0.1/shop sqlite:till.db", 0);
    assert_has(&printed.out, &["toklat certs", "toklat node n2"]);
    assert!(!printed.out.contains("s3cret"));
    assert_eq!(folder.mode("cluster.toml"), 0o600);

    let written = folder.read("cluster.toml");
    assert_has(&folder.run("init sqlite:a.db", 1).err, &["exists already"]);
    assert_eq!(folder.read("cluster.toml"), written);
}

#[test]
fn init_keeps_relative_paths_right_for_a_file_elsewhere() {
    let folder = Folder::empty();
    folder.sql("till", &format!("pragma journal_mode = wal; {SCHEMA}"));
    let printed = folder.run("init sqlite:till.db --config etc/shop.toml", 0);
    assert_has(&printed.out, &["TOKLAT_CONFIG=etc/shop.toml"]);
    assert_eq!(folder.json("check --config etc/shop.toml")[0]["tables"][0], "items");
}
