//! Ctrl-C and termination signals. The first runs the command's action, if it has set one. Otherwise the process
//! removes its temporary files and exits.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use raphson::{Error, Result};

type Action = Box<dyn FnOnce() + Send>;

static ACTION: Mutex<Option<Action>> = Mutex::new(None);
static PRINTS_JSON: AtomicBool = AtomicBool::new(false);

pub fn install_handler(as_json: bool) {
    PRINTS_JSON.store(as_json, Ordering::Relaxed);
    let was_hangup_ignored = ignore_hangup();
    // Without a handler a signal still ends the process, and the next run removes its temporary files.
    let _ = ctrlc::set_handler(|| {
        let action = lock(&ACTION).take();
        // The action has its own thread, so that a second signal is handled while it runs.
        if action.is_none_or(|action| std::thread::Builder::new().spawn(action).is_err()) {
            exit_with_error(&Error::Failed("stopped".to_owned()));
        }
    });
    // The handler also takes SIGHUP, which would defeat `nohup`.
    if was_hangup_ignored {
        ignore_hangup();
    }
}

/// Ignores SIGHUP, and returns whether it was ignored already.
fn ignore_hangup() -> bool {
    #[cfg(unix)]
    // SAFETY: `SIG_IGN` installs no code.
    return unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) } == libc::SIG_IGN;
    #[cfg(not(unix))]
    false
}

/// Runs `action` on the next signal, which then does not end the process.
pub fn set_action(action: impl FnOnce() + Send + 'static) {
    *lock(&ACTION) = Some(Box::new(action));
}

fn exit_with_error(error: &Error) -> ! {
    let exit_code = crate::report_error(error, PRINTS_JSON.load(Ordering::Relaxed));
    raphson::remove_temporary_files();
    std::process::exit(exit_code.into())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Unfinished outputs, which a signal saves before the process exits. It does not wait for running tasks, only for a
/// call of [`InterruptGuard::update`] or [`InterruptGuard::finish`] that is in progress.
pub struct InterruptGuard<T>(Arc<Mutex<Option<T>>>);

impl<T: Send + 'static> InterruptGuard<T> {
    /// On a signal, `save` receives `outputs`, and returns the text that follows "stopped" in the error message.
    pub fn new(outputs: T, save: impl FnOnce(T) -> Result<String> + Send + 'static) -> Self {
        let shared_outputs = Arc::new(Mutex::new(Some(outputs)));
        let guard = Self(shared_outputs.clone());
        set_action(move || {
            // The lock is held until the exit, which blocks the threads that would use the outputs.
            let mut outputs = lock(&shared_outputs);
            let result = outputs.take().map_or(Ok(String::new()), save);
            exit_with_error(&result.map_or_else(|error| error, |detail| Error::Failed(format!("stopped{detail}"))));
        });
        guard
    }
}

impl<T> InterruptGuard<T> {
    pub fn update<R>(&self, update: impl FnOnce(&mut T) -> R) -> R {
        update(lock(&self.0).as_mut().expect("the outputs are taken only at the end"))
    }

    pub fn finish<R>(self, finish: impl FnOnce(T) -> R) -> R {
        let mut outputs = lock(&self.0);
        finish(outputs.take().expect("the outputs are taken only at the end"))
    }
}

/// The action still shares the outputs, and would keep their temporary files from being removed.
impl<T> Drop for InterruptGuard<T> {
    fn drop(&mut self) {
        lock(&self.0).take();
    }
}
