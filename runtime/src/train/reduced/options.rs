//! The tuning constants of reduced training. Errors are relative to a field's variation.

use raphson_dsl::MAX_AXES;

pub(super) struct ReducedOptions {
    /// The worst validation error to reach, unless a `tol` is stated.
    pub default_tol: f64,
    /// The tolerance of the training solutions over that of the model. The rows read their derivatives, which are
    /// less accurate than their values.
    pub snapshot_tol_fraction: f64,
    /// If their errors limit the model, training starts again, once, with this factor on that tolerance and on the
    /// projection's.
    pub tightening_factor: f64,
    /// A solve that misses that tolerance is still used if its estimate is within this fraction of the model's.
    pub max_snapshot_error_fraction: f64,
    /// The tolerance of the solves that give outputs and gradients, over that of the model.
    pub output_tol_fraction: f64,
    /// Training gives up if more than this fraction of its tasks has no usable solution.
    pub max_failed_fraction: f64,
    /// A task whose variation is below this fraction of the typical one is left to the full solve.
    pub min_relative_size: f64,
    pub rounds: RoundOptions,
    pub projection: ProjectionOptions,
    pub rows: RowOptions,
    /// The estimate is at least this fraction of the worst validation error.
    pub estimate_floor_fraction: f64,
}

impl Default for ReducedOptions {
    fn default() -> Self {
        Self {
            default_tol: 1e-5,
            snapshot_tol_fraction: 0.02,
            tightening_factor: 0.01,
            max_snapshot_error_fraction: 0.5,
            output_tol_fraction: 0.1,
            max_failed_fraction: 0.1,
            min_relative_size: 1e-3,
            rounds: RoundOptions::default(),
            projection: ProjectionOptions::default(),
            rows: RowOptions::default(),
            estimate_floor_fraction: 0.5,
        }
    }
}

pub(super) struct RoundOptions {
    /// The first training set has this many tasks, and as many again for each param that varies.
    pub initial_task_count: usize,
    /// The same for the smallest validation set.
    pub validation_task_count: usize,
    /// A validation set is at least this fraction of the training set, which it then joins.
    pub growth_fraction: f64,
    pub max_task_count: usize,
    pub max_mode_count: usize,
    /// The modes are at most this fraction of the training tasks, so that their projection errors stay representative.
    pub max_modes_per_task: f64,
    /// The first model of a round has the modes that project every training task to this fraction of the tolerance.
    pub projection_error_fraction: f64,
    /// The factor on the number of modes from one model of a round to the next.
    pub mode_growth: f64,
    /// The tasks on which the indicators are computed, with no solve, to find the hardest.
    pub pool_size: usize,
    /// The fraction of the pool whose estimate may exceed the tolerance, and so takes a full solve. It crowds at the
    /// ends of the ranges, so uniform tasks have a bound of their own.
    pub max_declined_fraction: f64,
    pub max_uniform_declined_fraction: f64,
    /// Training gives up unless, within this many rounds, the error falls by `min_improvement`, and by its ratio to the
    /// tolerance to the power `min_improvement_exponent`.
    pub stall_round_count: usize,
    pub min_improvement: f64,
    pub min_improvement_exponent: f64,
    /// More accurate solutions are tried once the error is within this multiple of the tolerance: if training stalls, or
    /// else after two rounds if a mode has so few coefficients that solves are cheap.
    pub max_tightening_error_ratio: f64,
    pub max_cheap_coefficient_count: usize,
    /// Up to this many training tasks, each round chooses between a linear and a logarithmic scale for each param.
    pub max_scale_search_task_count: usize,
    /// If a model takes more iterations than this, its first iterate is fitted again.
    pub max_mean_iteration_count: f64,
    /// It is kept unless it raises the estimates above this multiple of the tolerance.
    pub max_refit_score_ratio: f64,
    /// That fit, and that of the correction, end at this fraction of the tolerance.
    pub guess_tol_fraction: f64,
}

impl Default for RoundOptions {
    fn default() -> Self {
        Self {
            initial_task_count: 8,
            validation_task_count: 6,
            growth_fraction: 0.4,
            max_task_count: 1000,
            max_mode_count: 320,
            max_modes_per_task: 0.85,
            projection_error_fraction: 0.3,
            mode_growth: 1.2,
            pool_size: 2048,
            max_declined_fraction: 0.05,
            max_uniform_declined_fraction: 0.001,
            stall_round_count: 3,
            min_improvement: 1.3,
            min_improvement_exponent: 0.3,
            max_tightening_error_ratio: 100.0,
            max_cheap_coefficient_count: 1200,
            max_scale_search_task_count: 200,
            max_mean_iteration_count: 1.5,
            max_refit_score_ratio: 1.1,
            guess_tol_fraction: 0.03,
        }
    }
}

pub(super) struct ProjectionOptions {
    /// The degree of the modes' polynomials, for one to four axes.
    pub degrees: [usize; MAX_AXES],
    /// The Gauss nodes along each axis beyond the degree, in a whole patch and in one that a region may cut.
    pub extra_node_count: usize,
    pub extra_cut_node_count: usize,
    /// The projection error to reach, over the model's tolerance.
    pub tol_fraction: f64,
    /// A patch is bisected if its squared error is at least this fraction of the largest.
    pub refinement_fraction: f64,
    /// It is bisected along each axis whose highest degrees have this fraction of the largest energy.
    pub axis_fraction: f64,
    /// The limit on the coefficients of one mode.
    pub max_coefficient_count: usize,
    pub max_refinement_count: usize,
    /// A field that is not judged is measured against this multiple of its size.
    pub unjudged_scale_factor: f64,
}

impl Default for ProjectionOptions {
    fn default() -> Self {
        Self {
            degrees: [16, 14, 10, 8],
            extra_node_count: 2,
            extra_cut_node_count: 5,
            tol_fraction: 0.005,
            refinement_fraction: 0.02,
            axis_fraction: 0.1,
            max_coefficient_count: 150_000,
            max_refinement_count: 40,
            unjudged_scale_factor: 30.0,
        }
    }
}

pub(super) struct RowOptions {
    /// About this many interior points are candidates.
    pub candidate_count: usize,
    /// The number of rows is this multiple of the number of modes, plus `extra_row_count`.
    pub rows_per_mode: f64,
    pub extra_row_count: usize,
    /// This fraction of the rows is drawn uniformly, and the rest by leverage.
    pub uniform_fraction: f64,
    /// Each constraint gets at least this many points, so that each is checked.
    pub min_points_per_constraint: f64,
    /// A row's noise is at least what this fraction of the projection error would cause if it were smooth.
    pub noise_floor_fraction: f64,
}

impl Default for RowOptions {
    fn default() -> Self {
        Self {
            candidate_count: 3000,
            rows_per_mode: 3.0,
            extra_row_count: 16,
            uniform_fraction: 0.15,
            min_points_per_constraint: 2.0,
            noise_floor_fraction: 0.3,
        }
    }
}
