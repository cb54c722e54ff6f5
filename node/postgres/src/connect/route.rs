//! Keeps all connections of a site on one server, across restarts and failovers.
//!
//! Apply's barriers mean something only in the log that capture reads. So while a log is open, no
//! connection may reach another server, and when one does afterwards, the earlier ones are closed.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::task::AbortHandle;
use toklat_converge::Fault;

use super::session::Incarnation;

#[derive(Default)]
pub(super) struct Route(Mutex<State>);

#[derive(Default)]
struct State {
    /// The index of the URL's host, and what answered there.
    reached: Option<(usize, Incarnation)>,
    connections: Vec<AbortHandle>,
    pins: usize,
}

/// While it lives, the route stays as it is.
pub(crate) struct Pin(Arc<Route>);

impl Route {
    pub fn pin(self: &Arc<Self>) -> Pin {
        self.state().pins += 1;
        Pin(self.clone())
    }

    pub fn pinned_host(&self) -> Option<usize> {
        let state = self.state();
        state.reached.as_ref().filter(|_| state.pins > 0).map(|(host, _)| *host)
    }

    /// Takes note of a new connection, with the task that drives it if it has one.
    pub fn admit(
        &self,
        host: usize,
        server: Incarnation,
        task: Option<AbortHandle>,
    ) -> Result<(), Fault> {
        let mut state = self.state();
        if state.reached.as_ref().is_some_and(|(_, known)| *known != server) {
            if state.pins > 0 {
                let cause =
                    "the server has restarted or failed over, and capture has yet to follow";
                return Err(Fault::Unavailable(cause.into()));
            }
            state.connections.drain(..).for_each(|connection| connection.abort());
        }
        state.reached = Some((host, server));
        state.connections.retain(|connection| !connection.is_finished());
        state.connections.extend(task);
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.state().pins -= 1;
    }
}
