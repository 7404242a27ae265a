//! SOAP (Vyas and others, 2024): Adam, run in the eigenbasis of each matrix's gradient statistics.
//!
//! The losses are ill-conditioned along directions that mix many weights, which Adam's diagonal scaling cannot correct.

use faer::{Mat, Side, unzip, zip};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::backend::Stored;

/// A larger dimension of a matrix is not preconditioned, because that would cost more than the gradient.
pub(crate) const MAX_PRECONDITIONED_DIMENSION: usize = 256;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SoapOptions {
    /// The decay rate of the first moment.
    beta_1: f64,
    /// The decay rate of the second moment and of the gradient statistics.
    beta_2: f64,
    /// Added to the root of the second moment, only to avoid dividing zero by zero.
    epsilon: f64,
    /// Each entry of the normalised step is clipped to this magnitude, in the eigenbasis.
    max_step_entry: f64,
    /// The learning rate rises linearly over this many steps, and then decays linearly to zero.
    warm_up_steps: usize,
    /// The steps between eigendecompositions, per `refresh_dimension` of the largest preconditioned dimension.
    refresh_interval: usize,
    refresh_dimension: usize,
}

impl Default for SoapOptions {
    fn default() -> Self {
        Self {
            beta_1: 0.9,
            beta_2: 0.99,
            epsilon: 1e-30,
            max_step_entry: 3.0,
            warm_up_steps: 20,
            refresh_interval: 5,
            refresh_dimension: 100,
        }
    }
}

/// SOAP for a list of matrices, with a learning-rate schedule.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Optimiser {
    options: SoapOptions,
    /// The length of the learning-rate schedule.
    step_count: usize,
    states: Vec<MatrixState>,
}

impl Optimiser {
    /// `matrices` yields each matrix's shape and peak learning rate. With `max_preconditioned_dimension` zero, this is
    /// Adam.
    pub fn new(
        matrices: impl Iterator<Item = ((usize, usize), f64)>,
        max_preconditioned_dimension: usize,
        step_count: usize,
    ) -> Self {
        let create_state =
            |(shape, learning_rate)| MatrixState::new(shape, learning_rate, max_preconditioned_dimension);
        Self { options: SoapOptions::default(), step_count, states: matrices.map(create_state).collect() }
    }

    /// Applies one step to `values`. If any gradient entry is not finite, neither `values` nor the state changes.
    pub fn update(&mut self, values: &mut [Mat<f64>], gradients: &[Mat<f64>], step_index: usize) {
        if !gradients.iter().all(Mat::is_all_finite) {
            return;
        }
        let options = &self.options;
        let warm_up = (step_index + 1) as f64 / options.warm_up_steps as f64;
        let decay = 1.0 - step_index as f64 / self.step_count as f64;
        let schedule = warm_up.min(decay);
        let matrices = values.par_iter_mut().zip(&mut self.states).zip(gradients).with_max_len(1);
        matrices.for_each(|((matrix, state), gradient)| {
            let direction = state.compute_direction(gradient, options);
            *matrix -= direction * (schedule * state.learning_rate);
            state.update_preconditioners(gradient, options);
        });
    }
}

/// The decayed sum of the gradient's Gram matrices along one dimension, and its eigenvectors at the last refresh.
#[derive(Clone, Serialize, Deserialize)]
struct Preconditioner {
    #[serde(with = "Stored")]
    statistics: Mat<f64>,
    #[serde(with = "Stored")]
    eigenbasis: Mat<f64>,
}

impl Preconditioner {
    fn new(dimension: usize) -> Self {
        Self { statistics: Mat::zeros(dimension, dimension), eigenbasis: Mat::identity(dimension, dimension) }
    }

    /// Recomputes the eigenbasis and returns the change of basis, `oldᵀ·new`. If the eigendecomposition fails, keeps
    /// the old basis and returns `None`.
    fn refresh_eigenbasis(&mut self) -> Option<Mat<f64>> {
        let eigenbasis = self.statistics.self_adjoint_eigen(Side::Lower).ok()?.U().to_owned();
        let change_of_basis = self.eigenbasis.transpose() * &eigenbasis;
        self.eigenbasis = eigenbasis;
        Some(change_of_basis)
    }
}

/// The left and right factors of a two-sided transform. `None` is the identity.
type Factors<'a> = [Option<&'a Mat<f64>>; 2];

/// `leftᵀ·matrix·right`.
fn rotate(matrix: &Mat<f64>, [left, right]: Factors) -> Mat<f64> {
    let product = left.map_or_else(|| matrix.clone(), |left| left.transpose() * matrix);
    match right {
        Some(right) => product * right.as_ref(),
        None => product,
    }
}

/// `left·matrix·rightᵀ`.
fn rotate_back(matrix: &Mat<f64>, [left, right]: Factors) -> Mat<f64> {
    let product = left.map_or_else(|| matrix.clone(), |left| left * matrix);
    match right {
        Some(right) => product * right.transpose(),
        None => product,
    }
}

/// The optimiser's state for one matrix.
#[derive(Clone, Serialize, Deserialize)]
struct MatrixState {
    learning_rate: f64,
    /// The moving average of the gradient, in the eigenbasis.
    #[serde(with = "Stored")]
    first_moment: Mat<f64>,
    /// The moving average of the squared gradient, in the eigenbasis.
    #[serde(with = "Stored")]
    second_moment: Mat<f64>,
    /// For the rows and for the columns.
    preconditioners: [Option<Preconditioner>; 2],
    /// The number of gradients in the moments.
    update_count: i32,
}

impl MatrixState {
    fn new((row_count, column_count): (usize, usize), learning_rate: f64, max_dimension: usize) -> Self {
        let create_preconditioner =
            |dimension| (2..=max_dimension).contains(&dimension).then(|| Preconditioner::new(dimension));
        Self {
            learning_rate,
            first_moment: Mat::zeros(row_count, column_count),
            second_moment: Mat::zeros(row_count, column_count),
            preconditioners: [row_count, column_count].map(create_preconditioner),
            update_count: 0,
        }
    }

    /// Updates the moments, and returns Adam's ascent direction, whose entries are of order one.
    fn compute_direction(&mut self, gradient: &Mat<f64>, options: &SoapOptions) -> Mat<f64> {
        let SoapOptions { beta_1, beta_2, epsilon, max_step_entry, .. } = *options;
        self.update_count += 1;
        let first_bias_correction = (1.0 - beta_1.powi(self.update_count)).recip();
        let second_bias_correction = (1.0 - beta_2.powi(self.update_count)).recip();
        let eigenbases = self.preconditioners.each_ref().map(|side| Some(&side.as_ref()?.eigenbasis));
        let mut direction = rotate(gradient, eigenbases);
        zip!(&mut direction, &mut self.first_moment, &mut self.second_moment).for_each(
            |unzip!(entry, first, second)| {
                *first = beta_1 * *first + (1.0 - beta_1) * *entry;
                *second = beta_2 * *second + (1.0 - beta_2) * *entry * *entry;
                let root_mean_square = (*second * second_bias_correction).sqrt() + epsilon;
                *entry = (*first * first_bias_correction / root_mean_square).clamp(-max_step_entry, max_step_entry);
            },
        );
        rotate_back(&direction, eigenbases)
    }

    /// Accumulates the gradient statistics, and refreshes the eigenbases when that is due.
    fn update_preconditioners(&mut self, gradient: &Mat<f64>, options: &SoapOptions) {
        let mut max_dimension = 0;
        for (side, gradient) in self.preconditioners.iter_mut().zip([gradient.as_ref(), gradient.transpose()]) {
            if let Some(side) = side {
                side.statistics = &side.statistics * options.beta_2 + gradient * gradient.transpose();
                max_dimension = max_dimension.max(gradient.nrows());
            }
        }
        let interval = options.refresh_interval * max_dimension.div_ceil(options.refresh_dimension);
        if interval > 0 && self.update_count as usize % interval == 1 {
            self.refresh_eigenbases();
        }
    }

    /// Moves both moments to the new eigenbases. The second transforms as the variances of independent entries.
    fn refresh_eigenbases(&mut self) {
        let changes = self.preconditioners.each_mut().map(|side| side.as_mut()?.refresh_eigenbasis());
        let squared_changes =
            changes.each_ref().map(|change| Some(zip!(change.as_ref()?).map(|unzip!(entry)| entry * entry)));
        self.first_moment = rotate(&self.first_moment, changes.each_ref().map(Option::as_ref));
        self.second_moment = rotate(&self.second_moment, squared_changes.each_ref().map(Option::as_ref));
    }
}

#[cfg(test)]
mod tests {
    use std::f64::consts::PI;

    use super::*;
    use crate::nn::normalize_gradient;

    const SHAPE: (usize, usize) = (8, 6);

    /// `‖left·(W - minimiser)·right‖²/2`. Its Hessian has condition number 1e8, and no eigenvector along an axis.
    struct Quadratic {
        left: Mat<f64>,
        right: Mat<f64>,
        minimiser: Mat<f64>,
    }

    impl Quadratic {
        fn new() -> Self {
            // The orthogonal DCT-IV matrix, with its rows scaled geometrically from 1 to 1e-2.
            let create_factor = |dimension: usize| {
                let size = dimension as f64;
                Mat::from_fn(dimension, dimension, |row, column| {
                    let singular_value = 1e-2_f64.powf(row as f64 / (size - 1.0));
                    let angle = PI * (row as f64 + 0.5) * (column as f64 + 0.5) / size;
                    singular_value * (2.0 / size).sqrt() * angle.cos()
                })
            };
            let (row_count, column_count) = SHAPE;
            Self {
                left: create_factor(row_count),
                right: create_factor(column_count).transpose().to_owned(),
                minimiser: Mat::from_fn(row_count, column_count, |row, column| {
                    ((1 + row * column_count + column).pow(2) as f64).sin()
                }),
            }
        }

        fn compute_residual(&self, weights: &Mat<f64>) -> Mat<f64> {
            &self.left * (weights - &self.minimiser) * &self.right
        }

        fn compute_gradient(&self, weights: &Mat<f64>) -> Mat<f64> {
            self.left.transpose() * self.compute_residual(weights) * self.right.transpose()
        }

        /// Normalises each gradient, as training does.
        fn take_steps(&self, optimiser: &mut Optimiser, weights: &mut Mat<f64>, steps: std::ops::Range<usize>) {
            for step_index in steps {
                let gradient = normalize_gradient(vec![self.compute_gradient(weights)]);
                optimiser.update(std::slice::from_mut(weights), &gradient, step_index);
            }
        }
    }

    /// An optimiser for one matrix of [`SHAPE`], and that matrix, set to zero.
    fn start_run(learning_rate: f64, max_preconditioned_dimension: usize, step_count: usize) -> (Optimiser, Mat<f64>) {
        let (row_count, column_count) = SHAPE;
        let matrices = std::iter::once((SHAPE, learning_rate));
        (Optimiser::new(matrices, max_preconditioned_dimension, step_count), Mat::zeros(row_count, column_count))
    }

    fn serialise(optimiser: &Optimiser) -> Vec<u8> {
        postcard::to_allocvec(optimiser).unwrap()
    }

    /// The expected values follow Algorithm 1 of Kingma and Ba (2015), with epsilon zero.
    #[test]
    fn unpreconditioned_steps_equal_adam() {
        const STEP_COUNT: usize = 60;
        const LEARNING_RATE: f64 = 0.05;
        let (row_count, column_count) = SHAPE;
        let compute_gradient = |step: usize, row: usize, column: usize| {
            10_f64.powi(-(row as i32)) * (0.3 + (0.4 * (step * (column + 1)) as f64 + row as f64).sin())
        };
        let (mut optimiser, mut weights) = start_run(LEARNING_RATE, 0, STEP_COUNT);
        let mut expected = weights.clone();
        let mut first_moments = weights.clone();
        let mut second_moments = weights.clone();
        for step in 0..STEP_COUNT {
            let gradient = Mat::from_fn(row_count, column_count, |row, column| compute_gradient(step, row, column));
            let time = (step + 1) as f64;
            let learning_rate = LEARNING_RATE * (time / 20.0).min(1.0 - step as f64 / STEP_COUNT as f64);
            for entry in (0..row_count).flat_map(|row| (0..column_count).map(move |column| (row, column))) {
                first_moments[entry] = 0.9 * first_moments[entry] + 0.1 * gradient[entry];
                second_moments[entry] = 0.99 * second_moments[entry] + 0.01 * gradient[entry].powi(2);
                let mean = first_moments[entry] / (1.0 - 0.9_f64.powf(time));
                let mean_square = second_moments[entry] / (1.0 - 0.99_f64.powf(time));
                expected[entry] -= learning_rate * mean / mean_square.sqrt();
            }
            optimiser.update(std::slice::from_mut(&mut weights), &[gradient], step);
            let difference = (&weights - &expected).norm_max();
            assert!(difference < 1e-13, "step {step}: the weights differ from Adam's by {difference:e}");
        }
    }

    #[test]
    fn soap_ends_far_below_adam_on_an_ill_conditioned_quadratic() {
        const STEP_COUNT: usize = 1000;
        let quadratic = Quadratic::new();
        let compute_final_loss = |learning_rate, max_preconditioned_dimension| {
            let (mut optimiser, mut weights) = start_run(learning_rate, max_preconditioned_dimension, STEP_COUNT);
            quadratic.take_steps(&mut optimiser, &mut weights, 0..STEP_COUNT);
            0.5 * quadratic.compute_residual(&weights).squared_norm_l2()
        };
        let soap_loss = compute_final_loss(0.1, MAX_PRECONDITIONED_DIMENSION);
        for learning_rate in [0.01, 0.03, 0.1, 0.3, 1.0] {
            let adam_loss = compute_final_loss(learning_rate, 0);
            assert!(soap_loss < 1e-3 * adam_loss, "SOAP: {soap_loss:e}; Adam at rate {learning_rate}: {adam_loss:e}");
        }
    }

    #[test]
    fn non_finite_gradient_changes_neither_weights_nor_state() {
        let quadratic = Quadratic::new();
        let gradient = quadratic.compute_gradient(&(&quadratic.minimiser * 2.0));
        let mut optimiser = Optimiser::new([(SHAPE, 0.1); 2].into_iter(), MAX_PRECONDITIONED_DIMENSION, 10);
        let mut weights = vec![quadratic.minimiser; 2];
        optimiser.update(&mut weights, &[gradient.clone(), gradient.clone()], 0);
        let expected_weights = weights.clone();
        let expected_state = serialise(&optimiser);
        for value in [f64::NAN, f64::INFINITY, f64::NEG_INFINITY] {
            // The first matrix's gradient is finite, and must be skipped too.
            let mut gradients = [gradient.clone(), gradient.clone()];
            gradients[1][(3, 2)] = value;
            optimiser.update(&mut weights, &gradients, 1);
            assert_eq!(weights, expected_weights, "gradient entry {value}");
            assert!(serialise(&optimiser) == expected_state, "gradient entry {value} changed the state");
        }
    }

    #[test]
    fn serialised_state_resumes_bit_for_bit() {
        const STEP_COUNT: usize = 40;
        let quadratic = Quadratic::new();
        let (mut uninterrupted, mut expected) = start_run(0.1, MAX_PRECONDITIONED_DIMENSION, STEP_COUNT);
        quadratic.take_steps(&mut uninterrupted, &mut expected, 0..STEP_COUNT);
        // The eigenbases are refreshed in the 11th step: interrupt before it, after it, and between refreshes.
        for interruption in [10, 11, 13] {
            let (mut optimiser, mut weights) = start_run(0.1, MAX_PRECONDITIONED_DIMENSION, STEP_COUNT);
            quadratic.take_steps(&mut optimiser, &mut weights, 0..interruption);
            let mut resumed: Optimiser = postcard::from_bytes(&serialise(&optimiser)).unwrap();
            quadratic.take_steps(&mut resumed, &mut weights, interruption..STEP_COUNT);
            assert_eq!(weights, expected, "interrupted after {interruption} steps");
            assert!(serialise(&resumed) == serialise(&uninterrupted), "interrupted after {interruption} steps");
        }
    }
}
