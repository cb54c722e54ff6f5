//! Loopback ports that no other test will take.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

/// Below the ephemeral range, so that no outgoing connection takes a port while its server is down.
const PORTS: Range<u16> = 20_000..30_000;

/// The system releases these locks when the process ends.
static RESERVATIONS: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// A port that is free for TCP and UDP, and reserved until this process ends.
pub fn free_port() -> u16 {
    let directory = std::env::temp_dir().join("toklat-test-ports");
    if fs::create_dir(&directory).is_ok() {
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o1777))
            .expect("the lock directory is ours");
    }
    for port in PORTS {
        let path = directory.join(port.to_string());
        let Ok(lock) = File::open(&path).or_else(|_| File::create(&path)) else { continue };
        let address = (Ipv4Addr::LOCALHOST, port);
        if lock.try_lock().is_ok() && is_free(address) {
            RESERVATIONS.lock().expect("pushing does not panic").push(lock);
            return port;
        }
    }
    panic!("no port in {PORTS:?} is free, or {} is not writable", directory.display());
}

fn is_free(address: (Ipv4Addr, u16)) -> bool {
    TcpListener::bind(address).is_ok() && UdpSocket::bind(address).is_ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_port_is_given_twice() {
        assert_ne!(super::free_port(), super::free_port());
    }
}
