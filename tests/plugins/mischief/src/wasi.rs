//! Reaches for WASI, as a guest built for `wasm32-wasip2` would. Only what is called is declared.

use self::wasi::sockets::network::IpAddressFamily;

wit_bindgen::generate!({
    inline: "
        package bulkhead:mischief;

        world reach {
            import wasi:cli/stdout@0.2.0;
            import wasi:clocks/monotonic-clock@0.2.0;
            import wasi:filesystem/preopens@0.2.0;
            import wasi:sockets/tcp-create-socket@0.2.0;
        }

        package wasi:io@0.2.0 {
            interface poll { resource pollable { block: func(); } }
            interface streams { resource output-stream; }
        }
        package wasi:cli@0.2.0 {
            interface stdout {
                use wasi:io/streams@0.2.0.{output-stream};
                get-stdout: func() -> output-stream;
            }
        }
        package wasi:clocks@0.2.0 {
            interface monotonic-clock {
                use wasi:io/poll@0.2.0.{pollable};
                subscribe-duration: func(when: u64) -> pollable;
            }
        }
        package wasi:filesystem@0.2.0 {
            interface types { resource descriptor; }
            interface preopens {
                use types.{descriptor};
                get-directories: func() -> list<tuple<descriptor, string>>;
            }
        }
        package wasi:sockets@0.2.0 {
            interface network {
                enum ip-address-family { ipv4, ipv6 }
                enum error-code {
                    unknown, access-denied, not-supported, invalid-argument, out-of-memory, timeout,
                    concurrency-conflict, not-in-progress, would-block, invalid-state, new-socket-limit,
                    address-not-bindable, address-in-use, remote-unreachable, connection-refused,
                    connection-reset, connection-aborted, datagram-too-large, name-unresolvable,
                    temporary-resolver-failure, permanent-resolver-failure,
                }
            }
            interface tcp { resource tcp-socket; }
            interface tcp-create-socket {
                use network.{ip-address-family, error-code};
                use tcp.{tcp-socket};
                create-tcp-socket: func(address-family: ip-address-family) -> result<tcp-socket, error-code>;
            }
        }
    ",
    generate_all,
});

/// Every file is reached through one of these.
pub fn folders() -> usize {
    wasi::filesystem::preopens::get_directories().len()
}

/// Neither binds nor connects it.
pub fn create_socket() {
    _ = wasi::sockets::tcp_create_socket::create_tcp_socket(IpAddressFamily::Ipv4);
}

pub fn sleep() {
    wasi::clocks::monotonic_clock::subscribe_duration(60_000_000_000).block();
}

pub fn keep_stdout() {
    std::mem::forget(wasi::cli::stdout::get_stdout());
}
