//! What can go wrong at a site, sorted by what to do about it.

/// Each message names the cause and, where there is one, the operator's next step.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// A lost connection, a full disk, a server that restarts: connect again later.
    #[error("{0}")]
    Unavailable(String),
    /// A lock wait ran out, or a deadlock: roll back and try again soon.
    #[error("the application holds locks that are needed")]
    Contention,
    /// The database will not take these rows. Only this fault parks a transaction. The message
    /// may hold row values, so it belongs in the error queue and never in a log.
    #[error("{0}")]
    Refused(String),
    /// A setting, a privilege, a schema or a gap in the log: nothing moves until it is mended.
    #[error("{0}")]
    Stopped(String),
}

impl Fault {
    pub(crate) fn trail_shrank() -> Fault {
        Fault::Unavailable("a trail was cut back while it was read; it is being fetched".to_owned())
    }

    pub fn superseded(own_epoch: u64, site_epoch: u64) -> Fault {
        Fault::Stopped(format!(
            "the site has been taken over under epoch {site_epoch}, and this node has {own_epoch}; \
             that settles by itself once this node is in touch with a quorum"
        ))
    }
}

impl From<toklat_protocol::DecodeError> for Fault {
    fn from(error: toklat_protocol::DecodeError) -> Fault {
        Fault::Stopped(format!("what Toklat stored cannot be read: {error}"))
    }
}

/// Why an attempt to apply a batch ended early.
#[derive(Debug)]
pub(crate) enum Interrupt {
    Fault(Fault),
    /// What is in memory no longer describes the site: load it again.
    Stale,
    /// A local commit voided the plan: make a new one.
    Replan,
    /// Capture has not reached this barrier yet, and the application waits for our locks.
    CaptureBehind(crate::Mark),
}

impl From<Fault> for Interrupt {
    fn from(fault: Fault) -> Interrupt {
        Interrupt::Fault(fault)
    }
}
