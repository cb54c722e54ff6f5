//! Randomness from one seed, virtual time, and an executor that runs tasks in order of that time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::mem;
use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

/// SplitMix64.
pub struct Random(Cell<u64>);

impl Random {
    pub fn new(seed: u64) -> Random {
        Random(Cell::new(seed))
    }

    pub fn below(&self, bound: usize) -> usize {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mut bits = self.0.get();
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ (bits >> 31)) % bound as u64) as usize
    }

    pub fn between(&self, lowest: i64, highest: i64) -> i64 {
        lowest + self.below((highest - lowest + 1) as usize) as i64
    }

    pub fn percent(&self, likelihood: usize) -> bool {
        self.below(100) < likelihood
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        (1..items.len()).for_each(|last| items.swap(last, self.below(last + 1)));
    }
}

type Task = Pin<Box<dyn Future<Output = ()>>>;

/// Tasks wait only by sleeping, so there is nothing to wake.
#[derive(Default)]
pub struct Executor {
    now: Cell<u64>,
    /// Left by the task that has just gone to sleep.
    wake_at: Cell<u64>,
    /// By time, then by turn.
    sleepers: RefCell<BTreeMap<(u64, u64), Task>>,
    turns: Cell<u64>,
}

impl Executor {
    pub fn now(&self) -> u64 {
        self.now.get()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.schedule(self.now(), Box::pin(task));
    }

    fn schedule(&self, time: u64, task: Task) {
        let turn = self.turns.replace(self.turns.get() + 1);
        self.sleepers.borrow_mut().insert((time, turn), task);
    }

    pub async fn sleep(&self, ticks: u64) {
        self.wake_at.set(self.now() + ticks);
        let mut has_slept = false;
        poll_fn(
            |_| if mem::replace(&mut has_slept, true) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
    }

    /// Asks `judge` after each turn whether to go on. Drops all tasks at the end.
    pub fn run<T>(&self, mut judge: impl FnMut() -> ControlFlow<T>) -> T {
        let mut context = Context::from_waker(Waker::noop());
        loop {
            let next = self.sleepers.borrow_mut().pop_first();
            let ((time, _), mut task) = next.expect("some tasks never end");
            self.now.set(time);
            if task.as_mut().poll(&mut context).is_pending() {
                self.schedule(self.wake_at.get(), task);
            }
            if let ControlFlow::Break(verdict) = judge() {
                self.sleepers.take();
                return verdict;
            }
        }
    }
}

/// Drops `future` at the first await where `crashes` says so.
pub async fn until_crash<T>(
    future: impl Future<Output = T>,
    crashes: impl Fn() -> bool,
) -> Option<T> {
    let mut future = std::pin::pin!(future);
    poll_fn(|context| match crashes() {
        true => Poll::Ready(None),
        false => future.as_mut().poll(context).map(Some),
    })
    .await
}
