//! Coordinate search over the scales of the initial weights, which affect the final error more than training does.

use raphson_dsl::Point;

use super::data::Minibatch;
use super::gradient::{LossDefinition, Objective};
use crate::assembly::RowWeights;
use crate::error::Result;
use crate::monitor::{Progress, Stage};
use crate::train::initial_weights::{InitialWeightOptions, InitialWeights};
use crate::train::layout::{ModelLayout, ModelSize};
use crate::train::run::{clamp_loss, combine_losses};

#[derive(Clone, Debug)]
pub(super) struct SearchOptions {
    /// The multiplicative step of each pass over the search directions.
    pub step_factors: Vec<f64>,
    /// The largest number of consecutive steps in one direction.
    pub max_steps_per_direction: usize,
    /// A step is accepted if it multiplies the loss by less than this ratio.
    pub max_loss_ratio: f64,
    /// A deep network gains more from training, so a single layer is selected only if its loss is smaller by this factor.
    pub min_single_layer_gain: f64,
}

impl Default for SearchOptions {
    fn default() -> Self {
        Self {
            step_factors: vec![2.0, 1.25],
            max_steps_per_direction: 5,
            max_loss_ratio: 0.93,
            min_single_layer_gain: 5.0,
        }
    }
}

/// The hyperparameters that one step scales.
#[derive(Clone, Copy)]
enum Direction {
    AllFrequencies,
    CoordinateFrequency(usize),
    WarpFrequency(usize),
    /// Raises the frequency along one axis, and lowers it along the others.
    Anisotropy(usize),
    SingularityScale,
    HiddenGain,
    EquationWeight,
    Ridge,
}

impl Direction {
    /// The exponent of `factor` is larger for the hyperparameters to which the loss is less sensitive.
    fn apply_step(self, mut weights: InitialWeights, factor: f64) -> InitialWeights {
        let scales = &mut weights.scales;
        match self {
            Self::AllFrequencies => {
                for frequency in scales.coordinate_scales.iter_mut().chain(&mut scales.warp_scales) {
                    *frequency *= factor;
                }
            }
            Self::CoordinateFrequency(axis) => scales.coordinate_scales[axis] *= factor,
            Self::WarpFrequency(axis) => scales.warp_scales[axis] *= factor * factor,
            Self::Anisotropy(raised_axis) => {
                for (axis, frequency) in scales.coordinate_scales.iter_mut().enumerate() {
                    *frequency *= if axis == raised_axis { factor.sqrt() } else { (factor * factor).recip() };
                }
            }
            Self::SingularityScale => scales.singularity_scale *= factor,
            Self::HiddenGain => scales.hidden_gain *= factor.sqrt(),
            Self::EquationWeight => weights.equation_weight *= factor * factor,
            Self::Ridge => weights.ridge = (weights.ridge * factor.powi(6)).max(RowWeights::MIN_RIDGE),
        }
        weights
    }
}

/// Each example's loss with untrained `weights`, after one Newton step from its initial iterate.
pub(super) fn compute_initial_losses(
    layout: &ModelLayout,
    loss: &LossDefinition,
    minibatch: &Minibatch,
    weights: &InitialWeights,
    seed: u64,
) -> Result<Vec<f64>> {
    let network = weights.build_network(layout, seed);
    let row_weights = weights.build_row_weights(layout);
    let objective = Objective::new(loss, minibatch.select_inputs(0), &network, &row_weights)?;
    let jets = objective.fit_jets(&minibatch.initial_values)?;
    Ok(objective.take_newton_step(&jets)?.losses)
}

#[derive(Clone, Copy)]
struct Candidate {
    weights: InitialWeights,
    loss: f64,
}

pub(super) struct InitialWeightSearch<'a> {
    pub layout: &'a ModelLayout,
    pub loss: &'a LossDefinition,
    /// The examples on which candidates are compared.
    pub minibatch: &'a Minibatch,
    pub seed: u64,
    /// The starting point of the search.
    pub defaults: &'a InitialWeightOptions,
    pub options: &'a SearchOptions,
}

impl InitialWeightSearch<'_> {
    /// Searches at `size` and, unless the architecture is fixed, for a single layer with as many features.
    pub fn find_best_weights(&self, size: ModelSize, progress: Progress) -> Result<InitialWeights> {
        let deep = self.search_at_size(size, progress)?;
        if self.is_architecture_fixed() {
            return Ok(deep.weights);
        }
        let wide = self.search_at_size(ModelSize { width: size.width * size.depth, depth: 1, ..size }, progress)?;
        let is_wide_better = self.options.min_single_layer_gain * wide.loss < deep.loss;
        let architecture = if is_wide_better { "wide" } else { "deep" };
        tracing::debug!(architecture, deep_loss = deep.loss, wide_loss = wide.loss, "selected the network");
        Ok(if is_wide_better { wide.weights } else { deep.weights })
    }

    fn is_architecture_fixed(&self) -> bool {
        let settings = &self.layout.assembler.problem.program().settings;
        settings.depth.is_some()
            || settings.width.is_some()
            || settings.features.is_some()
            || settings.activation.is_some()
            // Near a singularity a solution needs products of the inputs, which only later layers represent.
            || !self.layout.encoding.singularities.is_empty()
    }

    fn search_at_size(&self, size: ModelSize, progress: Progress) -> Result<Candidate> {
        let mut best = self.evaluate_candidate(InitialWeights::new(self.layout, size, self.defaults))?;
        // To represent a smooth solution a single layer must cancel its warps, which loses accuracy.
        if best.weights.is_single_layer() {
            let mut weights = best.weights;
            weights.scales.warp_scales = Point::default();
            let unwarped = self.evaluate_candidate(weights)?;
            if unwarped.loss < best.loss {
                best = unwarped;
            }
        }
        let directions = self.list_directions(&best.weights);
        let line_search_count = self.options.step_factors.len() * directions.len();
        for (pass, &factor) in self.options.step_factors.iter().enumerate() {
            for (index, &direction) in directions.iter().enumerate() {
                let completed_count = pass * directions.len() + index;
                progress(Stage::SearchingInitialWeights, completed_count as f64 / line_search_count as f64);
                let increased = self.search_line(best, direction, factor)?;
                best = if increased.loss < best.loss {
                    increased
                } else {
                    self.search_line(best, direction, factor.recip())?
                };
            }
        }
        let InitialWeights { width, depth, equation_weight, ridge, .. } = best.weights;
        tracing::debug!(width, depth, equation_weight, ridge, loss = best.loss, "searched the initial weights");
        Ok(best)
    }

    fn list_directions(&self, weights: &InitialWeights) -> Vec<Direction> {
        let encoding = &self.layout.encoding;
        let axes = 0..encoding.axis_count;
        let is_warped = |&axis: &usize| !weights.scales.is_harmonic[axis] && weights.scales.warp_scales[axis] != 0.0;
        let mut directions = vec![Direction::AllFrequencies];
        directions.extend(axes.clone().map(Direction::CoordinateFrequency));
        directions.extend(axes.clone().filter(is_warped).map(Direction::WarpFrequency));
        if weights.is_single_layer() && encoding.axis_count > 1 {
            directions.extend(axes.map(Direction::Anisotropy));
        }
        if !encoding.singularities.is_empty() {
            directions.push(Direction::SingularityScale);
        }
        if !weights.is_single_layer() {
            directions.push(Direction::HiddenGain);
        }
        directions.extend([Direction::EquationWeight, Direction::Ridge]);
        directions
    }

    /// Repeats one step from `best` for as long as it lowers the loss enough.
    fn search_line(&self, mut best: Candidate, direction: Direction, factor: f64) -> Result<Candidate> {
        for _ in 0..self.options.max_steps_per_direction {
            let candidate = self.evaluate_candidate(direction.apply_step(best.weights, factor))?;
            if candidate.loss < self.options.max_loss_ratio * best.loss {
                best = candidate;
            } else {
                break;
            }
        }
        Ok(best)
    }

    /// The candidate's loss lies between the training loss and the geometric mean of the examples' losses, so that one
    /// failing example does not mask an improvement in the others.
    fn evaluate_candidate(&self, weights: InitialWeights) -> Result<Candidate> {
        let losses = compute_initial_losses(self.layout, self.loss, self.minibatch, &weights, self.seed)?;
        let mean_log_loss = losses.iter().map(|&loss| clamp_loss(loss).ln()).sum::<f64>() / losses.len() as f64;
        let (training_loss, _) = combine_losses(&losses);
        Ok(Candidate { weights, loss: (training_loss * mean_log_loss.exp()).sqrt() })
    }
}
