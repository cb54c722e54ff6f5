//! The grants for a role that is no superuser: enough, and none too many.

use toklat_converge::{Commit, Fault};
use toklat_protocol::{Catalog, TableName, TableRules};
use toklat_site::{Severity, Site};

use crate::{Database, SERVER, ints, site_at};

const SCHEMA: &str = "
    CREATE ROLE tenant; CREATE SCHEMA s; CREATE TABLE s.t (id int PRIMARY KEY);
    ALTER TABLE s.t OWNER TO tenant, ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
    REVOKE DELETE ON s.t FROM tenant; CREATE TABLE u (id int PRIMARY KEY)";

/// All that a node does at a site, without a survey's leave.
async fn work(site: &dyn Site) -> Result<(), Fault> {
    let names = [
        TableName { schema: Some("s".into()), name: "t".into() },
        TableName::in_default_schema("u"),
    ];
    let tables = names.into_iter().map(|name| (name, TableRules::default())).collect();
    site.prepare(&Catalog { tables, ..Catalog::default() }).await?;
    drop(site.log(None).await?);
    let mut writer = site.writer().await?;
    writer.load().await?;
    writer.begin().await?;
    writer.insert(0, &[&ints([1])]).await?;
    writer.commit(Commit::default()).await
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn without_any_one_of_them_the_work_fails() {
    let database = Database::with(SCHEMA).await;
    let site = site_at(&SERVER.url(&database.name).replace("postgres@", "humble@"), "shop");
    database.sql("CREATE ROLE humble LOGIN");
    let grants = site.grants(&|_| true, &[]).await.unwrap();
    assert_eq!(grants.len(), 8, "{grants:#?}");
    assert!(!grants.iter().any(|grant| grant.contains("postgres")), "{grants:#?}");
    for omitted in &grants {
        database.sql(
            &grants.iter().filter(|grant| *grant != omitted).cloned().collect::<Vec<_>>().join(";"),
        );
        let outcome = work(&site).await;
        assert!(matches!(outcome, Err(Fault::Stopped(_))), "without {omitted}: {outcome:?}");
        database.until("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)").await;
        database.site.uninstall().await.unwrap();
        database.sql(
            "REASSIGN OWNED BY humble TO postgres; DROP OWNED BY humble; DROP ROLE humble;
             CREATE ROLE humble LOGIN",
        );
    }
    database.sql(&grants.join(";"));
    assert_eq!(site.grants(&|_| true, &[]).await.unwrap(), [""; 0]);
    let findings = site.survey(&|_| true).await.unwrap().findings;
    assert!(findings.iter().all(|finding| finding.severity == Severity::Warning), "{findings:?}");
    work(&site).await.unwrap();
    database.until("NOT EXISTS (SELECT FROM pg_replication_slots WHERE active)").await;
    site.uninstall().await.unwrap();
}
