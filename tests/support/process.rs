//! What Linux reports about a process in `/proc`.

use std::fs;

/// A process, by its id.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    pub fn resident_bytes(self) -> u64 {
        self.status_bytes("VmRSS")
    }

    pub fn peak_resident_bytes(self) -> u64 {
        self.status_bytes("VmHWM")
    }

    /// The CPU time of the threads that are still alive.
    pub fn cpu_ms(self) -> f64 {
        // A thread's `schedstat` begins with the nanoseconds that the thread has run.
        let nanoseconds = |stat: String| stat.split(' ').next().unwrap().parse::<f64>().unwrap();
        self.thread_files("schedstat").map(nanoseconds).sum::<f64>() / 1e6
    }

    pub fn children(self) -> Vec<Process> {
        let ids = self.thread_files("children").collect::<Vec<_>>().join(" ");
        ids.split_whitespace().map(|id| Process(id.parse().unwrap())).collect()
    }

    pub fn signal(self, name: &str) {
        let kill = format!("kill -{name} {}", self.0);
        assert!(std::process::Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn status_bytes(self, key: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
        line.trim_matches(|char: char| !char.is_ascii_digit()).parse::<u64>().unwrap() << 10
    }

    /// The contents of one file for each thread. A thread that ends meanwhile is left out.
    fn thread_files(self, file: &str) -> impl Iterator<Item = String> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0)).unwrap();
        threads.filter_map(move |thread| fs::read_to_string(thread.ok()?.path().join(file)).ok())
    }
}
