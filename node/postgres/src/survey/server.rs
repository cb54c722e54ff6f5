//! Findings about the server's settings and the role's privileges.

use tokio_postgres::Client;
use toklat_converge::Fault;
use toklat_site::Severity::{Blocker, Warning};
use toklat_site::{Finding, SiteName};

use super::grants::{self, Lack};
use crate::connect::Connector;
use crate::setup::Server;
use crate::sql;

const SETTINGS: &str = "
    SELECT current_setting('wal_level') AS wal_level,
        current_setting('max_replication_slots')::int AS most_slots,
        (SELECT count(*)::int FROM pg_replication_slots) AS slots,
        current_setting('max_wal_senders')::int AS most_senders,
        (SELECT count(*)::int FROM pg_stat_replication) AS senders,
        coalesce(current_setting('idle_replication_slot_timeout', true), '0') <> '0' AS expires_slots,
        current_setting('max_slot_wal_keep_size') = '-1' AS keeps_all_wal,
        current_setting('server_encoding') = 'SQL_ASCII' AS has_no_encoding";

pub(super) async fn findings(
    connector: &Connector,
    client: &Client,
    server: &Server,
    name: &SiteName,
) -> Result<Vec<Finding>, Fault> {
    let row = sql::row(client, SETTINGS).await?;
    let mut findings = Vec::new();
    let mut found = |severity, problem: &str, fix: &str| {
        findings.push(Finding::of_site(severity, problem, fix));
    };
    let restart = |setting: String| format!("ALTER SYSTEM SET {setting}; then restart the server");

    if server.is_standby {
        found(Blocker, "the server is a standby", "give the URL of the primary");
    }
    let wal_level: &str = row.get("wal_level");
    if wal_level != "logical" {
        let problem = format!("wal_level is {wal_level}, not logical");
        found(Blocker, &problem, &restart("wal_level = logical".to_owned()));
    }
    let slot = server.slot(name);
    let is_streaming = slot.is_some_and(|slot| slot.reader.is_some());
    for (is_needed, used, most, setting) in [
        (slot.is_none() && !server.has_started(), "slots", "most_slots", "max_replication_slots"),
        (!is_streaming, "senders", "most_senders", "max_wal_senders"),
    ] {
        let (used, most): (i32, i32) = (row.get(used), row.get(most));
        if is_needed && used >= most {
            let problem = format!("{setting} is {most}, which leaves none for Toklat");
            found(Blocker, &problem, &restart(format!("{setting} = {}", most + 4)));
        }
    }
    for Lack { problem, grant } in grants::of_server(connector, client, server, &[]).await? {
        found(Blocker, &problem, &grant);
    }
    if row.get("expires_slots") {
        found(
            Warning,
            "idle_replication_slot_timeout is set, so a node that is down for that long leaves a gap",
            "ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf()",
        );
    }
    if row.get("keeps_all_wal") {
        found(
            Warning,
            "max_slot_wal_keep_size is unlimited, so WAL can fill the disk while no node runs",
            "ALTER SYSTEM SET max_slot_wal_keep_size = '50GB' (or what the disk can spare); \
             SELECT pg_reload_conf()",
        );
    }
    if row.get("has_no_encoding") {
        found(
            Warning,
            "the database's encoding is SQL_ASCII, so it can hold text that is not UTF-8, which \
             cannot be replicated",
            "store only UTF-8, or move the data to a database with ENCODING 'UTF8'",
        );
    }
    Ok(findings)
}
