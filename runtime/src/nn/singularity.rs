//! Network inputs that describe a point's position relative to a singularity.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use raphson_dsl::{MAX_AXES, MultiIndex, NoInputs, Point, Var, jets};
use serde::{Deserialize, Serialize};

use crate::backend::{Column, Kernel};

/// A point at which fields are singular. Near it they are smooth functions of the inputs of [`jets::radial`], but not
/// of any warped coordinates.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Singularity {
    pub centre: Point,
    /// Two or more. Along any other axis the singularity extends as a line.
    pub axes: Vec<usize>,
    /// The radius within which the inputs are regularised.
    pub core_radius: f64,
    /// Whether the fields' gradients are unbounded, as where two boundary conditions disagree. Otherwise the singularity
    /// is a kink, for which sharp inputs would have to cancel to many digits.
    pub is_sharp: bool,
}

impl Singularity {
    pub(super) fn input_count(&self) -> usize {
        let axis_count = self.axes.len();
        if self.is_sharp { axis_count + 1 } else { axis_count * (axis_count + 1) / 2 }
    }

    /// The Chebyshev distance, over `axes`, to the box from `low` to `high` in reference coordinates.
    pub fn compute_distance_to_box(&self, low: Point, high: Point) -> f64 {
        let distance_along = |&axis: &usize| (low[axis] - self.centre[axis]).max(self.centre[axis] - high[axis]);
        self.axes.iter().map(distance_along).fold(0.0, f64::max)
    }

    /// Returns `[inputs, derivatives, points]` in row-major order. `coordinates` has one vector per axis.
    pub(super) fn evaluate_inputs(&self, coordinates: &[Vec<f64>], jet: &[MultiIndex]) -> Vec<f64> {
        static CACHE: LazyLock<Mutex<KernelCache>> = LazyLock::new(Default::default);
        let kernel = CACHE.lock().unwrap_or_else(PoisonError::into_inner).get_kernel(self, jet);
        kernel.run(coordinates[0].len(), &NoInputs, |var| match var {
            Var::Coordinate(axis) => Column::PerPoint(&coordinates[axis]),
            _ => unreachable!("a singularity's tape reads only coordinates"),
        })
    }
}

/// The arguments of [`jets::radial`], with floats as their bits.
#[derive(PartialEq, Eq, Hash)]
struct KernelKey {
    centre: [u64; MAX_AXES],
    axes: Vec<usize>,
    core_radius: u64,
    is_sharp: bool,
    jet: Vec<MultiIndex>,
}

/// The kernels of singularities. Deriving one costs more than running it on a tile of points.
#[derive(Default)]
struct KernelCache {
    kernels: HashMap<KernelKey, Arc<Kernel>>,
}

impl KernelCache {
    /// Each trained model can add new centres, so the cache is cleared at this size. A model needs one kernel per
    /// singularity and jet.
    const MAX_ENTRIES: usize = 1024;

    fn get_kernel(&mut self, singularity: &Singularity, jet: &[MultiIndex]) -> Arc<Kernel> {
        let Singularity { centre, ref axes, core_radius, is_sharp } = *singularity;
        let key = KernelKey {
            centre: centre.map(f64::to_bits),
            axes: axes.clone(),
            core_radius: core_radius.to_bits(),
            is_sharp,
            jet: jet.to_vec(),
        };
        if let Some(kernel) = self.kernels.get(&key) {
            return kernel.clone();
        }
        if self.kernels.len() >= Self::MAX_ENTRIES {
            self.kernels.clear();
        }
        let kernel = Arc::new(Kernel::interpreted(&jets::radial(centre, axes, core_radius, is_sharp, jet)));
        self.kernels.insert(key, kernel.clone());
        kernel
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_singularity() -> Singularity {
        Singularity { centre: [0.5, -1.0, 0.0, 0.0], axes: vec![0, 1], core_radius: 0.01, is_sharp: true }
    }

    #[test]
    fn cache_reuses_a_kernel_only_for_equal_arguments() {
        let mut cache = KernelCache::default();
        let kernel = cache.get_kernel(&create_singularity(), &[MultiIndex::NONE]);
        for other in [
            Singularity { centre: [0.5, 1.0, 0.0, 0.0], ..create_singularity() },
            Singularity { axes: vec![0, 2], ..create_singularity() },
            Singularity { core_radius: 0.02, ..create_singularity() },
            Singularity { is_sharp: false, ..create_singularity() },
        ] {
            assert!(!Arc::ptr_eq(&kernel, &cache.get_kernel(&other, &[MultiIndex::NONE])), "{other:?}");
        }
        let other_jet = jets::closure(&[MultiIndex::along(0, 1)]);
        assert!(!Arc::ptr_eq(&kernel, &cache.get_kernel(&create_singularity(), &other_jet)));
        assert!(Arc::ptr_eq(&kernel, &cache.get_kernel(&create_singularity(), &[MultiIndex::NONE])));
    }

    #[test]
    fn cache_size_is_bounded() {
        let mut cache = KernelCache::default();
        for index in 0..=KernelCache::MAX_ENTRIES {
            let singularity = Singularity { centre: [index as f64; MAX_AXES], ..create_singularity() };
            cache.get_kernel(&singularity, &[MultiIndex::NONE]);
        }
        assert!(cache.kernels.len() <= KernelCache::MAX_ENTRIES);
    }
}
