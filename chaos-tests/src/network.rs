//! A UDP proxy between nodes, which can lose, delay and cut their traffic.
//!
//! Each node binds a private address, and the proxy holds its public one. What node A sends to B's
//! public address is sent on from A's public address to B's private one, so replies come back the
//! same way and no state is needed. Any other sender is an operator, and always gets through.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::runtime::Runtime;
use toklat_servers::free_port;

const LARGEST_DATAGRAM: usize = 65_535;
/// Longer than any silence of a node towards a command that still runs.
const OPERATOR_IDLE: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct Network {
    routes: Arc<Routes>,
    runtime: Runtime,
}

#[derive(Debug, Default)]
struct Routes(Mutex<Tables>);

#[derive(Debug, Default)]
struct Tables {
    /// By private address.
    nodes: HashMap<SocketAddr, Arc<Front>>,
    damage: HashMap<(String, String), Damage>,
}

#[derive(Debug)]
struct Front {
    name: String,
    public: UdpSocket,
    private: SocketAddr,
}

#[derive(Debug, Clone, Copy, Default)]
struct Damage {
    loss: f64,
    delay: Duration,
}

impl Network {
    pub(crate) fn new() -> Network {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().expect("a runtime");
        Network { routes: Arc::default(), runtime }
    }

    /// Takes a node's public address. Returns the private one that the node must bind.
    pub(crate) fn attach(&self, name: &str, public: SocketAddr) -> SocketAddr {
        let _context = self.runtime.enter();
        let private = (Ipv4Addr::LOCALHOST, free_port()).into();
        let front = Arc::new(Front { name: name.into(), public: bind(public), private });
        self.routes.lock().nodes.insert(private, front.clone());
        self.runtime.spawn(forward(front, self.routes.clone()));
        private
    }

    /// Drops all that `from` sends to `to`. The other direction is untouched.
    pub fn cut(&self, from: &str, to: &str) {
        self.degrade(from, to, 1.0, Duration::ZERO);
    }

    /// Loses this share of what `from` sends to `to`, and delays the rest.
    pub fn degrade(&self, from: &str, to: &str, loss: f64, delay: Duration) {
        self.routes.lock().damage.insert((from.into(), to.into()), Damage { loss, delay });
    }

    pub fn heal(&self) {
        self.routes.lock().damage.clear();
    }
}

impl Routes {
    fn lock(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if the sender is not a node.
    fn between(&self, sender: SocketAddr, to: &Front) -> Option<(Arc<Front>, Damage)> {
        let tables = self.lock();
        let from = tables.nodes.get(&sender)?.clone();
        let damage = tables.damage.get(&(from.name.clone(), to.name.clone())).copied();
        Some((from, damage.unwrap_or_default()))
    }
}

fn bind(address: SocketAddr) -> UdpSocket {
    std::net::UdpSocket::bind(address)
        .and_then(|socket| socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)))
        .unwrap_or_else(|error| panic!("the proxy cannot bind {address}: {error}"))
}

/// A datagram that cannot be sent is lost, as on any network.
async fn forward(to: Arc<Front>, routes: Arc<Routes>) {
    let mut operators = HashMap::<SocketAddr, Weak<UdpSocket>>::new();
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    loop {
        let (length, sender) = to.public.recv_from(&mut buffer).await.expect("a bound socket");
        let (datagram, target) = (&buffer[..length], to.private);
        match routes.between(sender, &to) {
            Some((_, damage)) if fastrand::f64() < damage.loss => {}
            Some((from, damage)) if damage.delay.is_zero() => {
                from.public.send_to(datagram, target).await.ok();
            }
            Some((from, damage)) => {
                let datagram = datagram.to_vec();
                tokio::spawn(async move {
                    tokio::time::sleep(damage.delay).await;
                    from.public.send_to(&datagram, target).await.ok();
                });
            }
            None => {
                let socket = operators.get(&sender).and_then(Weak::upgrade).unwrap_or_else(|| {
                    let socket = Arc::new(bind((Ipv4Addr::LOCALHOST, 0).into()));
                    operators.retain(|_, socket| socket.strong_count() > 0);
                    operators.insert(sender, Arc::downgrade(&socket));
                    tokio::spawn(answer_operator(socket.clone(), to.clone(), sender));
                    socket
                });
                socket.send_to(datagram, target).await.ok();
            }
        }
    }
}

async fn answer_operator(socket: Arc<UdpSocket>, node: Arc<Front>, operator: SocketAddr) {
    let mut buffer = vec![0; LARGEST_DATAGRAM];
    while let Ok(Ok(length)) = tokio::time::timeout(OPERATOR_IDLE, socket.recv(&mut buffer)).await {
        node.public.send_to(&buffer[..length], operator).await.ok();
    }
}
