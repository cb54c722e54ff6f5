//! PostgreSQL servers, reused because they are slow to start. Each serves one site at a time, so
//! a test may crash it.

use std::sync::Mutex;

use toklat_servers::Postgres;

use crate::eventually;

static IDLE: Mutex<Vec<Postgres>> = Mutex::new(Vec::new());

pub const DATABASE: &str = "site";

/// A server with an empty [`DATABASE`].
#[derive(Debug)]
pub struct Lease {
    server: Option<Postgres>,
    is_pooled: bool,
}

impl Lease {
    pub fn pooled() -> Lease {
        let idle = IDLE.lock().expect("no holder panics").pop();
        Lease::new(idle.inspect(clear).unwrap_or_else(Postgres::start), true)
    }

    pub fn private(server: Postgres) -> Lease {
        Lease::new(server, false)
    }

    /// For a server that has the database already.
    pub fn restored(server: Postgres) -> Lease {
        Lease { server: Some(server), is_pooled: false }
    }

    /// For a server that has the database already.
    pub fn as_it_is(server: Postgres) -> Lease {
        Lease { server: Some(server), is_pooled: false }
    }

    fn new(server: Postgres, is_pooled: bool) -> Lease {
        server.create_database(DATABASE);
        Lease { server: Some(server), is_pooled }
    }

    pub fn server(&self) -> &Postgres {
        self.server.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // A failed test may have left its server down.
        if self.is_pooled && !std::thread::panicking() {
            IDLE.lock().expect("no holder panics").extend(self.server.take());
        }
    }
}

/// Dropping a database drops its slots, once the sessions of killed nodes have let go of them.
fn clear(server: &Postgres) {
    let script = format!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{DATABASE}';
         DROP DATABASE IF EXISTS {DATABASE};
         SELECT pg_replication_origin_drop(roname) FROM pg_replication_origin"
    );
    let attempt = || server.try_sql("postgres", &script).err();
    eventually("the last site to be dropped", attempt, Option::is_none);
}
