//! Adapters cost little, and one team's flood does not hold another team up.

use std::collections::HashSet;
use std::io::{ErrorKind, Read, read_to_string};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bulkhead_model::{Checkpoint, bench};

use crate::plugins::speed_of;
use crate::serving::completion;
use crate::support::*;
use crate::{Finding, ROUNDS, compare, median, once_quiet};

/// How many short requests the quiet team sends during a flood.
const PROBES: usize = 16;
/// With this pause between them, the short requests meet the flood's prefill and then its decoding.
const PROBE_PAUSE: Duration = Duration::from_millis(400);

pub fn adapters() -> Vec<Finding> {
    const CLIENTS: usize = 8;
    let (folder, base) = (scratch(), Checkpoint::open(&hub_folder(SMALL)).unwrap());
    let table = |client: usize| {
        let path = folder.path().join(client.to_string());
        bench::write_adapter(&base, &path, 16, client as u64).unwrap();
        format!("[models.adapter-{client}]\nsource = {SMALL:?}\nadapter = {path:?}\n")
    };
    let toml: Vec<_> = (0..CLIENTS).map(table).collect();
    let server = once_quiet(Small.serve_with(&toml.concat(), &["--speculation=off"]));
    let model = |client: usize, has_adapter: bool| json!({ "model": has_adapter.then(|| format!("adapter-{client}")) });

    let logprobs = |model: Value| {
        let request = completion(0, 8, 1).with(json!({ "logprobs": 1 })).with(model);
        server.post("/v1/completions", &request).ok()["choices"][0]["logprobs"].to_string()
    };
    let distinct: HashSet<_> =
        (0..=CLIENTS).map(|client| logprobs(model(client, client < CLIENTS))).collect();
    assert_eq!(distinct.len(), CLIENTS + 1, "each adapter must change the reply in its own way");

    let (on_base, on_adapters) = compare(|has_adapter| {
        let request = |client| completion(client, 24, 64).with(model(client, has_adapter));
        speed_of(&server, "/v1/completions", CLIENTS, request).0
    });
    let work = "Eight clients, each on its own adapter of rank 16 for every linear layer";
    vec![Finding::share(work, on_adapters, on_base, "of the base").at_least(0.8)]
}

pub fn flood() -> Vec<Finding> {
    [(32, None), (48, None), (48, Some(16))]
        .into_iter()
        .flat_map(|(requests, room)| flood_of(requests, room))
        .collect()
}

/// `room` is the size of both the batch and the queue, which otherwise have space for the whole flood.
fn flood_of(requests: usize, room: Option<usize>) -> [Finding; 2] {
    let limits = room.map(|room| format!("max_batch_size = {room}\n[limits]\nwaiting_requests = {room}\n"));
    let toml =
        limits.unwrap_or_default() + "[teams.loud]\nkeys = ['loud']\n[teams.quiet]\nkeys = ['quiet']\n";
    let server = once_quiet(Small.serve_with(&toml, &["--speculation=off", "--admin-key=admin"]));
    let alone = median((0..ROUNDS).map(|index| probe(&server, index).unwrap().seconds).collect());

    let mut flood: Vec<_> = (0..requests).map(|client| send_long(&server, client)).collect();
    let most_held = room.map_or(requests, |room| 2 * room) as u64;
    let probe_flood = |index| {
        sleep(PROBE_PAUSE);
        // What the server has refused or finished is sent again, so each short request meets the whole flood.
        wait_for("the flood to fill the server", || {
            for (client, socket) in flood.iter_mut().enumerate() {
                if is_answered(socket) {
                    *socket = send_long(&server, client);
                }
            }
            let held = &status(&server)["requests"];
            held["running"].number() + held["waiting"].number() >= most_held
        });
        probe(&server, ROUNDS + index)
    };
    let waits: Vec<_> = (0..PROBES).filter_map(probe_flood).collect();

    let beside = match room {
        Some(room) => {
            format!("beside another team's {requests} long ones, which fill a batch and a queue of {room}")
        }
        None => format!("beside another team's {requests} long ones"),
    };
    let steps = waits.iter().map(|wait| wait.steps as f64).reduce(f64::max).unwrap_or(f64::INFINITY);
    let seconds = waits.iter().map(|wait| wait.seconds).fold(0.0, f64::max);
    let unit = format!("steps and {seconds:.2} s at most, against {alone:.2} s alone");
    [
        Finding::new(format!("The first token of a short request {beside}"), steps, unit).at_most(10.0),
        Finding::new(
            "The same short requests",
            (PROBES - waits.len()) as f64,
            format!("of {PROBES} refused"),
        )
        .at_most(0.0),
    ]
}

/// How long a short request waited for its first token.
struct Wait {
    steps: u64,
    seconds: f64,
}

/// Sends a short request of the quiet team. It has no wait if it is refused.
///
/// The server's count of steps is read just before the request and just after its first token. So it includes
/// the step that was running when the request arrived, and can never be too low.
fn probe(server: &Server, index: usize) -> Option<Wait> {
    let steps = || status(server)["devices"][0]["steps"]["count"].number();
    let body = completion(index, 16, 4).with(json!({ "stream": true }));
    let request = server.request("POST", "/v1/completions").bearer_auth("quiet").json(&body);
    let (steps_before, started) = (steps(), Instant::now());
    let mut response = request.send().unwrap();
    if response.status() == 429 {
        return None;
    }
    assert_eq!(response.status(), 200);
    let mut field = [0; 5];
    response.read_exact(&mut field).unwrap();
    let wait = Wait { seconds: started.elapsed().as_secs_f64(), steps: steps() - steps_before };
    assert_eq!(&field, b"data:");
    let rest = read_to_string(response).unwrap();
    assert!(rest.contains(r#""finish_reason":"length""#), "{rest}");
    Some(wait)
}

fn status(server: &Server) -> Value {
    Reply::to(server.request("GET", "/status").bearer_auth("admin")).ok()
}

/// Sends a long request of the loud team, and does not wait for the reply.
fn send_long(server: &Server, client: usize) -> TcpStream {
    let request = http_post("/v1/completions", &completion(client, 512, 1000));
    let socket = server.send_raw(&request.replacen("\r\n", "\r\nauthorization: Bearer loud\r\n", 1));
    socket.set_nonblocking(true).unwrap();
    socket
}

fn is_answered(socket: &TcpStream) -> bool {
    !socket.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}
