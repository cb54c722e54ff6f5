//! TLS, authentication and settings. Opening the log makes both kinds of connection.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::fault::fault;

const ACCESS: &str = "
local all all trust
host all postgres 127.0.0.1/32 trust
host all scram 127.0.0.1/32 scram-sha-256
host all md5 127.0.0.1/32 md5
host all clear 127.0.0.1/32 password
hostssl all encrypted 127.0.0.1/32 trust
hostnossl all plain 127.0.0.1/32 trust
hostssl all certified 127.0.0.1/32 cert
";

/// Turns on TLS with a certificate for 127.0.0.1, and leaves all the files in the data directory.
fn secure(server: &Postgres) {
    let write = |name: &str, content: &str| {
        let (path, owner) = (server.data_dir().join(name), server.data_dir().metadata().unwrap());
        fs::write(&path, content).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&path, Some(owner.uid()), None).unwrap();
    };
    let named = |name: &str| {
        let mut parameters = CertificateParams::new([name.to_owned()]).unwrap();
        parameters.distinguished_name.push(DnType::CommonName, name);
        parameters
    };
    let [authority, _] = ["ca", "other"].map(|name| {
        let mut parameters = named(name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer =
            CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        write(&format!("{name}.crt"), &issuer.pem());
        issuer
    });
    for (file, name) in [("server", "127.0.0.1"), ("client", "certified")] {
        let key = KeyPair::generate().unwrap();
        write(&format!("{file}.crt"), &named(name).signed_by(&key, &authority).unwrap().pem());
        write(&format!("{file}.key"), &key.serialize_pem());
    }
    write("pg_hba.conf", ACCESS);
    server.sql("postgres", "ALTER SYSTEM SET ssl = on; ALTER SYSTEM SET ssl_ca_file = 'ca.crt'");
    server.restart();
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn each_ssl_mode_and_way_to_log_in() {
    let server = Postgres::start();
    let database = Database::new(&server, "tls", "CREATE TABLE t (v text)").await;
    database.sql(
        "CREATE USER scram SUPERUSER PASSWORD 'p@ss'; CREATE USER clear SUPERUSER PASSWORD 'p@ss';
         SET password_encryption = md5; CREATE USER md5 SUPERUSER PASSWORD 'p@ss';
         CREATE USER encrypted SUPERUSER; CREATE USER plain SUPERUSER;
         CREATE USER certified SUPERUSER; INSERT INTO t VALUES (repeat('x', 300000))",
    );
    let url = |user: &str, query: &str| {
        let query = query.replace('~', server.data_dir().to_str().unwrap());
        format!("postgres://{user}@127.0.0.1:{}/tls?{query}", server.port())
    };
    let no_tls = database.open_at(&url("postgres", "sslmode=require"), None).await;
    assert_stopped(no_tls, "does not offer TLS");
    secure(&server);

    let socket = format!("host={}&sslmode=require", server.socket_dir().display());
    let second_host =
        format!("host=127.0.0.1,127.0.0.1&port={},{}", toklat_servers::free_port(), server.port());
    for (user, query) in [
        ("plain", "sslmode=disable"),
        ("plain", "sslmode=prefer"),
        ("encrypted", "sslmode=allow"),
        ("encrypted", ""),
        ("encrypted", "sslmode=require"),
        ("encrypted", "sslmode=verify-ca&sslrootcert=~/ca.crt&host=localhost"),
        ("encrypted", "sslmode=verify-full&sslrootcert=~/ca.crt"),
        ("encrypted", "sslmode=verify-full&sslrootcert=~/server.crt"),
        ("certified", "sslcert=~/client.crt&sslkey=~/client.key"),
        ("scram:p%40ss", "channel_binding=require"),
        ("scram:p%40ss", "channel_binding=disable"),
        ("scram:p%40ss", "sslmode=disable&target_session_attrs=read-write"),
        ("md5:p%40ss", ""),
        ("clear:p%40ss", ""),
        ("scram", &socket),
        ("postgres", &second_host),
    ] {
        let opened = database.open_at(&url(user, query), None).await;
        let mut capture = opened.unwrap_or_else(|fault| panic!("{user} {query}: {fault}"));
        assert_eq!(capture.catch_up(&database).await.unwrap().len(), 1);
    }
    for (user, query, expected) in [
        ("encrypted", "sslmode=disable", "pg_hba.conf"),
        ("plain", "sslmode=require", "pg_hba.conf"),
        ("postgres", "sslmode=require&sslrootcert=~/other.crt", "UnknownIssuer"),
        ("postgres", "sslmode=verify-ca&sslrootcert=~/other.crt", "UnknownIssuer"),
        ("postgres", "sslrootcert=system", "UnknownIssuer"),
        ("postgres", "sslmode=verify-full&sslrootcert=~/ca.crt&host=localhost", "not valid for"),
        ("postgres", "sslmode=verify-ca&sslrootcert=~/absent.crt", "absent.crt"),
        ("scram:wrong", "", "password authentication failed"),
        ("scram", "", "password"),
        ("scram:p%40ss", "sslmode=disable&channel_binding=require", "channel binding"),
        ("md5:p%40ss", "channel_binding=require", "channel binding"),
        ("postgres", "dbname=absent", "create the database"),
    ] {
        let connector = Connector::parse(&url(user, query)).unwrap();
        assert_stopped(connector.connect("test").await, expected);
        assert_stopped(connector.replicate().await, expected);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn a_roles_settings_are_overruled() {
    let mut settings = vec![
        ("statement_timeout", "1h", "0"),
        ("idle_session_timeout", "1h", "0"),
        ("default_transaction_read_only", "on", "off"),
        ("default_transaction_isolation", "serializable", "read committed"),
        ("synchronous_commit", "off", "local"),
        ("search_path", "public", "pg_catalog"),
    ];
    if SHARED.major_version() >= 17 {
        settings.push(("transaction_timeout", "1h", "0"));
    }
    SHARED.sql("postgres", "CREATE USER opinionated");
    for (name, preferred, _) in &settings {
        SHARED.sql("postgres", &format!("ALTER USER opinionated SET {name} = '{preferred}'"));
    }
    let query = "?user=opinionated&options=-c%20work_mem=7MB%20-c%20TimeZone=5";
    let connector = Connector::parse(&(SHARED.url("postgres") + query)).unwrap();
    let client = connector.connect("test").await.unwrap();
    let others =
        [("work_mem", "", "7MB"), ("TimeZone", "", "UTC"), ("application_name", "", "toklat test")];
    for (name, _, expected) in settings.into_iter().chain(others) {
        let row = client.query_one("SELECT current_setting($1)", &[&name]).await.unwrap();
        assert_eq!(row.get::<_, &str>(0), expected);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL; ./test.sh runs it"]
async fn errors_are_sorted_by_what_to_do() {
    let client = Connector::parse(&SHARED.url("postgres")).unwrap().connect("test").await.unwrap();
    let fail = async |script| fault(client.batch_execute(script).await.unwrap_err());
    let broken = fail(
        "CREATE TEMP TABLE t (v int CONSTRAINT small CHECK (v < 5)); INSERT INTO t VALUES (77)",
    );
    let broken = broken.await;
    assert!(
        matches!(broken, Fault::Refused(text) if text.contains("(77)") && text.ends_with("small"))
    );
    let raised = fail("DO $$ BEGIN RAISE insufficient_privilege; END $$").await;
    assert!(matches!(raised, Fault::Refused(_)));
    assert_stopped::<()>(Err(fail("TABLE absent").await), "absent");
    assert_stopped::<()>(Err(fail("SET ROLE pg_monitor; TABLE pg_authid").await), "grant");
    let slow = fail("SET LOCAL statement_timeout = 50; SELECT pg_sleep(100)").await;
    assert_eq!(slow, Fault::Contention);
    let ended = fail("SELECT pg_terminate_backend(pg_backend_pid())").await;
    assert!(matches!(ended, Fault::Unavailable(_)));
}

#[tokio::test]
async fn pgbouncers_refusal_is_recognised() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://a@{}/b?sslmode=disable", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let mut socket = listener.accept().await.unwrap().0;
        let length = socket.read_u32().await.unwrap() as usize;
        socket.read_exact(&mut vec![0; length - 4]).await.unwrap();
        let fields = b"SFATAL\0C08P01\0Munsupported startup parameter in options: lc_monetary\0\0";
        let error = [b"E", &(4 + fields.len() as u32).to_be_bytes()[..], fields].concat();
        socket.write_all(&error).await.unwrap();
    });
    assert_stopped(Connector::parse(&url).unwrap().connect("test").await, "PgBouncer");
}
