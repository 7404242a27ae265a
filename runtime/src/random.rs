//! Seeded random streams.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// An independent random stream for each use of one seed, so that test tasks cannot leak into training.
///
/// The discriminant is the ChaCha stream ID. Changing it changes the tasks and the model that a seed produces.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RandomStream {
    Training = 0,
    Validation = 1,
    Testing = 2,
    Weights = 3,
    Points = 4,
    Sweep = 16,
}

impl RandomStream {
    /// Creates a generator at the start of this stream.
    pub fn create_rng(self, seed: u64) -> ChaCha8Rng {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        rng.set_stream(self as u64);
        rng
    }
}
