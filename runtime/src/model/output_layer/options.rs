//! The tuning constants of the output-layer solve.

use crate::linalg::conjugate_gradients::ConjugateGradientOptions;

/// What every model shares. A model's stopping rule is its [`NewtonSettings`](crate::model::NewtonSettings).
#[derive(Clone, Copy, Debug)]
pub(super) struct OutputLayerOptions {
    /// The Newton iterations per time slab, unless the problem states `newton_steps`.
    pub default_max_iterations: usize,
    /// The line search fails below this fraction of a step.
    pub min_step_length: f64,
    /// The factor on a task's ridge after a failed factorization.
    pub ridge_growth: f64,
    /// The largest quadrature weight of rows whose residuals a step may make non-finite, or a solution may leave so.
    pub max_non_finite_weight: f64,
    /// The nearest training tasks that are tried as initial guesses if the problem has input functions, which the
    /// distance between params ignores.
    pub warm_start_candidate_count: usize,
    /// The most tasks that one CPU thread solves together. They share each pass over the feature table.
    pub max_tasks_per_thread: usize,
    /// A factorization is reused as a preconditioner if it costs more than this many operations per table entry.
    pub min_reuse_flops_per_entry: f64,
    /// The iteration that reuses it.
    pub conjugate_gradients: ConjugateGradientOptions,
}

impl Default for OutputLayerOptions {
    fn default() -> Self {
        Self {
            default_max_iterations: 20,
            min_step_length: 0.03,
            ridge_growth: 100.0,
            max_non_finite_weight: 0.1,
            warm_start_candidate_count: 4,
            max_tasks_per_thread: 4,
            min_reuse_flops_per_entry: 500.0,
            conjugate_gradients: ConjugateGradientOptions::default(),
        }
    }
}
