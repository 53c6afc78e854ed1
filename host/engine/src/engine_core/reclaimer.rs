//! Frees one device's memory outside the scheduler's lock.
//!
//! Unmapping a model takes many milliseconds, and every request would wait for it under the lock. So
//! what the scheduler frees is only queued here. The ledger counts that memory as free at once, which
//! is why whoever is about to allocate must call [`Reclaimer::reclaim`] first. That also bounds the
//! queue: nothing new is allocated until what is queued has gone.

use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Reclaimer {
    queue: Mutex<Queue>,
    has_changed: Condvar,
    /// Held while memory is being freed, so that `reclaim` also waits for what another thread has taken.
    freeing: Mutex<()>,
}

#[derive(Default)]
struct Queue {
    memory: Vec<Box<dyn Send>>,
    has_stopped: bool,
}

impl Reclaimer {
    /// Has `memory` dropped soon, on another thread.
    pub fn defer(&self, memory: Box<dyn Send>) {
        self.queue.lock().memory.push(memory);
        self.has_changed.notify_one();
    }

    /// Returns when all that was deferred before the call has been freed.
    pub fn reclaim(&self) {
        let _freeing = self.freeing.lock();
        let memory = std::mem::take(&mut self.queue.lock().memory);
        drop(memory);
    }

    /// Whether `reclaim` would have nothing to wait for.
    pub fn is_idle(&self) -> bool {
        self.queue.lock().memory.is_empty() && !self.freeing.is_locked()
    }

    /// The body of the reclaimer's thread, which gives memory back even if nothing else needs it.
    pub fn run(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.has_changed.wait_while(&mut queue, |queue| queue.memory.is_empty() && !queue.has_stopped);
            if queue.memory.is_empty() {
                return;
            }
            drop(queue);
            self.reclaim();
        }
    }

    /// Lets the thread end once the queue is empty.
    pub fn stop(&self) {
        self.queue.lock().has_stopped = true;
        self.has_changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, Sender, channel};

    use super::*;

    /// Says when its drop has begun, and then holds the drop up until it is told to go on.
    struct SlowToFree {
        begun: Sender<()>,
        go_on: Receiver<()>,
    }

    impl Drop for SlowToFree {
        fn drop(&mut self) {
            self.begun.send(()).unwrap();
            self.go_on.recv().unwrap();
        }
    }

    #[test]
    fn memory_that_is_being_freed_holds_up_allocations_and_not_the_scheduler() {
        let reclaimer = Reclaimer::default();
        let ((begun, has_begun), (let_go_on, go_on)) = (channel(), channel());
        let (later, later_is_freed) = channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(|| reclaimer.run());
            reclaimer.defer(Box::new(SlowToFree { begun, go_on }));
            has_begun.recv().unwrap();
            assert!(!reclaimer.is_idle());
            reclaimer.defer(Box::new(later));

            let_go_on.send(()).unwrap();
            reclaimer.reclaim();
            assert_eq!(later_is_freed.try_recv(), Err(std::sync::mpsc::TryRecvError::Disconnected));
            reclaimer.stop();
        });
        assert!(reclaimer.is_idle());
    }
}
