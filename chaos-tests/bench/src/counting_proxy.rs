//! A loopback TCP proxy that counts what passes through it.

use std::io;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::thread;

/// Gives `client` a port that leads to `server_port`, for one connection. Returns the bytes that
/// it carried in both directions.
pub fn bytes_exchanged(server_port: u16, client: impl FnOnce(u16)) -> u64 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).expect("a free port");
    let port = listener.local_addr().expect("it is bound").port();
    let proxy = thread::spawn(move || {
        let (near, _) = listener.accept().expect("a client");
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, server_port)).expect("the server is up");
        thread::scope(|scope| {
            let sent = scope.spawn(|| forward(&near, &far));
            forward(&far, &near) + sent.join().expect("forwarding does not panic")
        })
    });
    client(port);
    proxy.join().expect("the proxy reached the server")
}

/// Either end may hang up abruptly, and what passed until then still counts.
fn forward(mut from: &TcpStream, mut to: &TcpStream) -> u64 {
    let (mut buffer, mut total) = (vec![0; 1 << 16], 0);
    while let Ok(length @ 1..) = io::Read::read(&mut from, &mut buffer)
        && io::Write::write_all(&mut to, &buffer[..length]).is_ok()
    {
        total += length as u64;
    }
    to.shutdown(Shutdown::Write).ok();
    total
}
