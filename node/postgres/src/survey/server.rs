//! Findings about the server's settings and the role's privileges.

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use toklat_converge::Fault;
use toklat_site::Severity::{Blocker, Warning};
use toklat_site::{Finding, SiteName};

use crate::fault::fault;
use crate::setup::Server;
use crate::sql;

const SETTINGS: &str = "
    SELECT quote_ident(current_user) AS role, quote_ident(current_database()) AS database,
        pg_is_in_recovery() AS is_standby, current_setting('wal_level') AS wal_level,
        current_setting('max_replication_slots')::int AS most_slots,
        (SELECT count(*)::int FROM pg_replication_slots) AS slots,
        current_setting('max_wal_senders')::int AS most_senders,
        (SELECT count(*)::int FROM pg_stat_replication) AS senders,
        (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user) AS replicates,
        has_database_privilege(current_database(), 'CREATE') AS creates,
        current_setting('max_slot_wal_keep_size') = '-1' AS keeps_all_wal,
        current_setting('server_encoding') = 'SQL_ASCII' AS has_no_encoding";

/// Checks the privilege, then fails for want of the slot: no slot can have this name.
const USE_A_SLOT: &str = "SELECT pg_replication_slot_advance('toklat probe', '0/1')";

pub(super) async fn findings(
    client: &Client,
    server: &Server,
    name: &SiteName,
) -> Result<Vec<Finding>, Fault> {
    let row = sql::row(client, SETTINGS).await?;
    let (role, database): (&str, &str) = (row.get("role"), row.get("database"));
    let mut findings = Vec::new();
    let mut found = |severity, problem: &str, fix: &str| {
        findings.push(Finding::of_site(severity, problem, fix));
    };
    let restart = |setting: String| format!("ALTER SYSTEM SET {setting}; then restart the server");

    if row.get("is_standby") {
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
    // Managed hosts grant replication by other means than the role's flags.
    if !row.get::<_, bool>("replicates") && !is_streaming && is_denied(client, USE_A_SLOT).await? {
        let problem = format!("role {role} may not use replication slots");
        found(Blocker, &problem, &format!("ALTER ROLE {role} REPLICATION"));
    }
    if !server.has_publication && !row.get::<_, bool>("creates") {
        let problem = format!("role {role} may not create a schema and a publication");
        found(Blocker, &problem, &format!("GRANT CREATE ON DATABASE {database} TO {role}"));
    }
    if is_denied(client, sql::BECOME_REPLICA).await? {
        let fix = match server.version {
            15.. => format!("GRANT SET ON PARAMETER session_replication_role TO {role}"),
            _ => format!("ALTER ROLE {role} SET session_replication_role = replica"),
        };
        found(Blocker, &format!("role {role} may not set session_replication_role"), &fix);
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

/// Tries a statement, and takes it back.
async fn is_denied(client: &Client, statement: &str) -> Result<bool, Fault> {
    let Err(error) = client.batch_execute(&format!("BEGIN; {statement}; ROLLBACK")).await else {
        return Ok(false);
    };
    let Some(code) = error.code() else { return Err(fault(error)) };
    sql::run(client, "ROLLBACK").await?;
    Ok(*code == SqlState::INSUFFICIENT_PRIVILEGE)
}
