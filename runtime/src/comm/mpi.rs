//! The MPI implementation of [`Ranks`].

use std::sync::{Mutex, MutexGuard, PoisonError};

use mpi::collective::SystemOperation;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

use super::Ranks;
use crate::error::{Error, Result};

/// Environment variables that MPI launchers set in each process.
const LAUNCHER_VARIABLES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_SIZE"];

/// MPI counts are 32-bit, so a longer buffer is sent in pieces of this size.
const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// The exit code of a Rust program that panics.
const PANIC_EXIT_CODE: u8 = 101;

/// All the processes of an MPI job. Dropping it waits for the others, so a rank that fails must [abort](Mpi::abort).
/// Dropping it during a panic does so.
pub struct Mpi {
    _universe: Universe,
    /// At the threading level `Serialized`, any thread may call MPI, but only one at a time.
    mutex: Mutex<()>,
    max_message_bytes: usize,
}

impl Mpi {
    /// Initialises MPI, or returns `None` if no launcher started this process. Call it once, from the main thread.
    pub fn start() -> Result<Option<Self>> {
        if LAUNCHER_VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
            return Ok(None);
        }
        match mpi::initialize_with_threading(mpi::Threading::Serialized) {
            Some((_universe, level)) if level >= mpi::Threading::Serialized => {
                Ok(Some(Self { _universe, mutex: Mutex::new(()), max_message_bytes: MAX_MESSAGE_BYTES }))
            }
            _ => Err(Error::Failed("MPI has been started already, or allows no threads; use Open MPI".to_owned())),
        }
    }

    /// Terminates every rank with the exit code `code`.
    pub fn abort(&self, code: u8) -> ! {
        crate::fs::remove_temporary_files();
        let (world, _guard) = self.lock_world();
        world.abort(code.into())
    }

    fn lock_world(&self) -> (SimpleCommunicator, MutexGuard<'_, ()>) {
        let guard = self.mutex.lock().unwrap_or_else(PoisonError::into_inner);
        (SimpleCommunicator::world(), guard)
    }
}

/// This runs before `MPI_Finalize`, in which a rank that panics would wait for ranks that wait for it.
impl Drop for Mpi {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort(PANIC_EXIT_CODE);
        }
    }
}

impl Ranks for Mpi {
    fn rank(&self) -> usize {
        let (world, _guard) = self.lock_world();
        world.rank() as usize
    }

    fn count(&self) -> usize {
        let (world, _guard) = self.lock_world();
        world.size() as usize
    }

    fn sum(&self, values: &mut [f64]) {
        let (world, _guard) = self.lock_world();
        for piece in values.chunks_mut(self.max_message_bytes / size_of::<f64>()) {
            let local_values = piece.to_vec();
            world.all_reduce_into(&local_values[..], piece, SystemOperation::sum());
        }
    }

    fn broadcast(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        let (world, _guard) = self.lock_world();
        let root = world.process_at_rank(0);
        let mut length = bytes.len();
        root.broadcast_into(&mut length);
        bytes.resize(length, 0);
        bytes.chunks_mut(self.max_message_bytes).for_each(|piece| root.broadcast_into(piece));
        bytes
    }

    fn gather(&self, bytes: Vec<u8>) -> Vec<Vec<u8>> {
        let (world, _guard) = self.lock_world();
        if world.rank() > 0 {
            let root = world.process_at_rank(0);
            root.send(&bytes.len());
            bytes.chunks(self.max_message_bytes).for_each(|piece| root.send(piece));
            return Vec::new();
        }
        let mut gathered = vec![bytes];
        for rank in 1..world.size() {
            let sender = world.process_at_rank(rank);
            let (length, _status) = sender.receive::<usize>();
            let mut received = vec![0u8; length];
            for piece in received.chunks_mut(self.max_message_bytes) {
                sender.receive_into(piece);
            }
            gathered.push(received);
        }
        gathered
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Runs `body` on two ranks, by launching the test `test_name` again. Returns the job's exit code.
    fn run_on_two_ranks(test_name: &str, body: fn(Mpi)) -> Option<i32> {
        if let Some(mpi) = Mpi::start().unwrap() {
            body(mpi);
            std::process::exit(0);
        }
        let mut launcher = Command::new("mpirun");
        launcher.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        launcher.args(["--oversubscribe", "--timeout", "120", "-n", "2"]).arg(std::env::current_exe().unwrap());
        launcher.args(["--exact", &format!("comm::mpi::tests::{test_name}")]).output().unwrap().status.code()
    }

    #[test]
    fn long_buffers_are_sent_in_pieces() {
        let exit_code = run_on_two_ranks("long_buffers_are_sent_in_pieces", |mut mpi| {
            mpi.max_message_bytes = 16;
            let create_bytes = |rank: usize| (0..37 + rank as u8).map(|index| index + rank as u8).collect::<Vec<_>>();
            assert_eq!(mpi.broadcast(create_bytes(mpi.rank())), create_bytes(0));
            let expected = if mpi.rank() == 0 { vec![create_bytes(0), create_bytes(1)] } else { Vec::new() };
            assert_eq!(mpi.gather(create_bytes(mpi.rank())), expected);
            let mut values = [1.0, 2.0, 3.0, 4.0, mpi.rank() as f64];
            mpi.sum(&mut values);
            assert_eq!(values, [2.0, 4.0, 6.0, 8.0, 1.0]);
        });
        assert_eq!(exit_code, Some(0));
    }

    #[test]
    fn panic_on_one_rank_aborts_the_job() {
        let exit_code = run_on_two_ranks("panic_on_one_rank_aborts_the_job", |mpi| {
            assert_eq!(mpi.rank(), 0, "rank 1 panics while rank 0 waits for it");
            mpi.sum(&mut [0.0]);
        });
        assert_eq!(exit_code, Some(PANIC_EXIT_CODE.into()));
    }
}
