//! Reduced models: Gauss-Newton on a few dozen modes, with a few hundred rows, and a calibrated error estimate.
//!
//! | module | job |
//! |---|---|
//! | `ranges` | The trained params, and polynomials in them |
//! | `map` | The map from the reference domain to a task's |
//! | `basis` | The modes |
//! | `sampled_tape`, `rows` | Tapes at fixed points, and the rows of a constraint |
//! | `system` | The solve, for one task in each SIMD lane |
//! | `points`, `reductions`, `outputs`, `evaluator` | Values at points, outputs and gradients, for many tasks |
//! | `solution` | A [`Solution`](crate::solver::Solution) from a task's coefficients |

mod basis;
mod evaluator;
mod map;
mod outputs;
mod points;
mod ranges;
mod reductions;
mod rows;
mod sampled_tape;
mod solution;
mod system;

use std::sync::{Arc, OnceLock};

pub(crate) use basis::{ReducedBasis, count_channels, locate_variable};
pub(crate) use evaluator::{ReducedEvaluator, Worker};
use faer::Mat;
pub(crate) use map::{KnotRole, MappedRegion, ReferenceMap};
pub(crate) use outputs::{ErrorBound, GRADIENT_TOL_FACTOR, OutputBuffers, OutputModel, OutputRequest};
pub(crate) use points::PointFrame;
pub(crate) use ranges::{Expansion, TrainedRange};
use raphson_dsl::Program;
use reductions::ReductionRule;
use rows::RowBlock;
pub(crate) use rows::RowSet;
pub(crate) use sampled_tape::SamplePoint;
use sampled_tape::Tabulator;
pub(crate) use system::{Indicators, LaneStatus, Workspace};

use crate::linalg::{PANEL, PackedMatrix};
use crate::problem::{Problem, Task};

/// Everything in a reduced model but its problem.
#[derive(Clone)]
pub(crate) struct ReducedParameters {
    /// One per param.
    pub ranges: Vec<TrainedRange>,
    /// [`Task::compute_input_hash`] of the training tasks.
    pub input_hash: String,
    pub map: ReferenceMap,
    /// A task's geometry vector.
    pub geometry: Expansion,
    pub basis: Arc<ReducedBasis>,
    /// The first iterate of a task's coefficients.
    pub guess: Expansion,
    /// The size of that guess's error in each coefficient.
    pub guess_errors: Vec<f64>,
    /// Is added to the solution. The rows leave an error that is largely a smooth function of the params.
    pub correction: Expansion,
    /// For each judged field, the quadratic form in the coefficients that gives its squared variation.
    pub variation_grams: Vec<Mat<f64>>,
    pub rows: Vec<RowSet>,
    pub calibration: Calibration,
    pub outputs: Option<OutputModel>,
    /// The tolerance of a solve that states none.
    pub tol: f64,
    pub worst_validation_error: f64,
}

/// Turns a task's indicators into an estimate of its relative error.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Calibration {
    pub residual_factor: f64,
    pub truncation_factor: f64,
    /// The smallest estimate. It covers the errors of the training solutions, which no indicator shows.
    pub floor: f64,
}

impl Calibration {
    pub fn estimate_error(&self, indicators: Indicators) -> f64 {
        if !(indicators.residual + indicators.truncation).is_finite() {
            return f64::INFINITY;
        }
        let residual_estimate = self.residual_factor * indicators.residual;
        residual_estimate.max(self.truncation_factor * indicators.truncation).max(self.floor)
    }
}

pub(crate) struct ReducedModel {
    pub problem: Problem,
    /// The problem with its statements in a canonical order, to which the parameters' indices refer.
    pub program: Arc<Program>,
    pub parameters: ReducedParameters,
    pub blocks: Vec<RowBlock>,
    /// The inverse squares of `guess_errors`, padded to whole panels.
    prior_weights: Vec<f64>,
    variation_grams: Vec<PackedMatrix>,
    /// One per reduction of the outputs, built on first use.
    reduction_rules: OnceLock<Vec<Option<ReductionRule>>>,
}

impl ReducedModel {
    pub fn new(problem: &Problem, program: Arc<Program>, parameters: ReducedParameters) -> Self {
        let tabulator = Tabulator { program: &program, basis: &parameters.basis, map: &parameters.map };
        let mut prior_weights: Vec<_> = parameters.guess_errors.iter().map(|error| error.powi(-2)).collect();
        prior_weights.resize(prior_weights.len().next_multiple_of(PANEL), 1.0);
        Self {
            blocks: parameters.rows.iter().map(|rows| RowBlock::new(tabulator, rows)).collect(),
            variation_grams: parameters.variation_grams.iter().map(|gram| PackedMatrix::new(gram.as_ref())).collect(),
            problem: problem.clone(),
            reduction_rules: OnceLock::new(),
            prior_weights,
            program,
            parameters,
        }
    }

    pub fn covers_params(&self, params: &[f64]) -> bool {
        self.parameters.ranges.iter().zip(params).all(|(range, &value)| range.contains(value))
    }

    /// The model of the outputs of `problem`, if it was trained on the same ones.
    pub fn find_outputs(&self, problem: &Problem) -> Option<&OutputModel> {
        let outputs = self.parameters.outputs.as_ref()?;
        (outputs.output_count() == problem.program().outputs.len() && outputs.hash == problem.compute_output_hash())
            .then_some(outputs)
    }

    pub fn covers_inputs(&self, task: &Task) -> bool {
        task.compute_input_hash() == self.parameters.input_hash
    }
}
