//! Keeps a request running for as long as a test needs, on a machine of any speed.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use super::server::{DEADLINE, parse_events};
use super::{Json, Server, tgi};

/// The length of a held reply. The server and the socket together buffer about a third of that.
pub const HELD_TOKENS: usize = 500;

/// A stream whose client has stopped reading. The reply is larger than all the buffers on its way,
/// so the request cannot end until the client reads on or hangs up. Dropping this hangs up.
pub struct HeldStream(BufReader<TcpStream>);

impl HeldStream {
    /// Reads the whole reply, and returns its last event.
    pub fn finish(self) -> Value {
        parse_events(self.0).last().unwrap()
    }

    /// Reads the whole reply, and checks that no token is missing.
    #[track_caller]
    pub fn assert_finishes(self) {
        let events: Vec<_> = parse_events(self.0).collect();
        assert_eq!(events.len(), HELD_TOKENS, "{:?}", events.last());
        assert_eq!(events[HELD_TOKENS - 1]["details"]["generated_tokens"], HELD_TOKENS);
    }
}

/// A body for `/generate_stream` whose reply is too large for [`Server::connect_with_small_buffers`].
pub fn large_stream() -> Value {
    tgi("1, 2, 3,", HELD_TOKENS).with(json!({ "parameters": { "top_n_tokens": 20 } }))
}

impl Server {
    /// Returns once the default model has started on the request.
    pub fn hold(&self) -> HeldStream {
        self.hold_with(json!({}))
    }

    /// Like [`Self::hold`], with more fields in the request.
    pub fn hold_with(&self, fields: Value) -> HeldStream {
        // A server without keys takes any key.
        self.hold_as("none", fields)
    }

    /// Like [`Self::hold_with`], for the caller with this key.
    pub fn hold_as(&self, key: &str, fields: Value) -> HeldStream {
        let (mut socket, body) = (self.connect_with_small_buffers(), large_stream().with(fields).to_string());
        // In HTTP/1.0 the reply is not cut into chunks.
        let head = format!(
            "POST /generate_stream HTTP/1.0\r\nhost: localhost\r\nx-api-key: {key}\r\ncontent-length: {}",
            body.len()
        );
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut reader = BufReader::new(socket);
        let lines = (&mut reader).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert!(head[0].ends_with(" 200 OK"), "{head:?}");
        HeldStream(reader)
    }

    /// A connection that buffers tens of kilobytes of a reply, where an ordinary one buffers megabytes.
    pub fn connect_with_small_buffers(&self) -> TcpStream {
        let address: SocketAddr = self.address.parse().unwrap();
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
        socket.set_recv_buffer_size(4 << 10).unwrap();
        // Linux sizes the server's send buffer by the segment size that the client announces.
        socket.set_tcp_mss(536).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket.connect(&address.into()).unwrap();
        socket.into()
    }
}
