//! Tests of the adjoint gradient against finite differences, and across ranks.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::PinetTrainer;
use super::gradient::Objective;
use crate::assembly::RowWeights;
use crate::backend::Device;
use crate::comm::{Communicator, Ranks};
use crate::error::Result;
use crate::model::Method;
use crate::nn::{Network, flatten_matrices};
use crate::problem::Problem;
use crate::train::family::Family;
use crate::train::initial_weights::{InitialWeightOptions, InitialWeights};
use crate::train::layout::ModelSize;
use crate::train::run::{TrainOptions, Trainer};

/// A nonlinear system with every kind of row: equations, an initial condition, a periodic condition and a slab join.
const SYSTEM: &str = "domain x in [0, 2], t in [0, 1]; field u, v; exact [u, v] = [sin(pi*x + t), 2 + cos(pi*x)*t]
    u_t + v*u_x - 0.1*u_xx = exact; v_t - u^2*v - v_xx = exact; [u, v] = exact at t = 0; periodic x
    method { width = 6, depth = 3, points = 180, time_blocks = 2 }";

crate::backend::on_each_device!(gradient_matches_finite_differences);

fn gradient_matches_finite_differences(device: Device) -> Result<()> {
    // The gradient treats the row scales as constants, which is exact only for a linear problem.
    let linear_system = SYSTEM.replace("v*u_x", "v_x").replace("u^2*v", "u");
    for (text, settings) in [
        (SYSTEM, "physics_weight = 0"),
        (&linear_system, "physics_weight = 0.7, activation = gaussian, features = last_layer"),
        (&linear_system, "labels = none"),
    ] {
        let family = Family::new(&Problem::parse(text)?.with_method(settings)?);
        let PinetTrainer { layout, data, seed, .. } = PinetTrainer::prepare(
            &family,
            &TrainOptions { device, method: Method::Newton, ..TrainOptions::default() },
        )?;
        let size = ModelSize::from_settings(family.base.program())?;
        let network = InitialWeights::new(&layout, size, &InitialWeightOptions::default()).build_network(&layout, seed);
        let row_weights = RowWeights { equations: 0.8, initial_condition: 1.7, ridge: 1e-5, cells: vec![[1.0; 3]; 20] };
        let minibatch = &data.minibatches[0];
        let inputs = minibatch.select_inputs(0);
        let loss_weights = [1.0, 0.3];
        let objective = Objective::new(&data.loss, inputs, &network, &row_weights)?;
        let jets = objective.fit_jets(&minibatch.initial_values)?;
        let gradient = objective.take_newton_step(&jets)?.compute_gradient(&loss_weights)?;

        let assert_derivative = |actual: f64, perturb: &dyn Fn(&mut Network, &mut RowWeights, f64)| {
            // With a smaller step, the rounding errors of the normal equations would dominate.
            let [right, left, far_right, far_left] = [2e-4, -2e-4, 4e-4, -4e-4].map(|step| {
                let mut network = network.clone();
                let mut row_weights = row_weights.clone();
                perturb(&mut network, &mut row_weights, step);
                let objective = Objective::new(&data.loss, inputs, &network, &row_weights).unwrap();
                let losses = objective.take_newton_step(&jets).unwrap().losses;
                losses[0] * loss_weights[0] + losses[1] * loss_weights[1]
            });
            let expected = (8.0 * (right - left) - (far_right - far_left)) / 24e-4;
            assert!(
                actual.abs() > 1e-8 && (actual - expected).abs() < 1e-5 * actual.abs() + 1e-9,
                "{settings}: the derivative is {actual:e}, expected {expected:e}"
            );
        };
        for (layer_index, layer) in gradient.layers.iter().enumerate() {
            for index in (0..layer.nrows() * layer.ncols()).step_by(5) {
                let entry = (index % layer.nrows(), index / layer.nrows());
                assert_derivative(layer[entry], &|network, _, step| network.layers[layer_index][entry] += step);
            }
        }
        let log_gradient = &gradient.row_weights;
        assert_derivative(log_gradient[(0, 0)], &|_, weights, step| weights.equations *= step.exp());
        assert_derivative(log_gradient[(0, 1)], &|_, weights, step| weights.initial_condition *= step.exp());
        assert_derivative(log_gradient[(0, 2)], &|_, weights, step| weights.ridge *= step.exp());
        assert_derivative(log_gradient[(4, 0)], &|_, weights, step| weights.cells[3][0] *= step.exp());
    }
    Ok(())
}

/// One of two ranks that run as threads.
struct ThreadRank {
    rank: usize,
    sender: Sender<Vec<f64>>,
    receiver: Mutex<Receiver<Vec<f64>>>,
}

impl Ranks for ThreadRank {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        2
    }

    fn sum(&self, values: &mut [f64]) {
        self.sender.send(values.to_vec()).unwrap();
        let received = self.receiver.lock().unwrap().recv().unwrap();
        for (value, other) in values.iter_mut().zip(received) {
            *value += other;
        }
    }

    fn broadcast(&self, _: Vec<u8>) -> Vec<u8> {
        unreachable!("an optimiser step calls only `sum`")
    }

    fn gather(&self, _: Vec<u8>) -> Vec<Vec<u8>> {
        unreachable!("an optimiser step calls only `sum`")
    }
}

#[test]
fn gradient_on_two_ranks_matches_one_rank() -> Result<()> {
    let options = TrainOptions { device: Device::Cpu, method: Method::Newton, ..TrainOptions::default() };
    let trainer = PinetTrainer::prepare(&Family::new(&Problem::parse(SYSTEM)?), &options)?;
    let compute_gradient = |communicator| {
        let mut state = trainer.create_state().unwrap();
        state.row_weights.ridge = 1e-5;
        let (_, gradient) = state.compute_gradient(&trainer.data, 0, communicator, &trainer.options.optimiser).unwrap();
        faer::Col::from_iter(flatten_matrices(&gradient.into_matrices()))
    };
    let (first_sender, second_receiver) = channel();
    let (second_sender, first_receiver) = channel();
    let ranks = [
        ThreadRank { rank: 0, sender: first_sender, receiver: first_receiver.into() },
        ThreadRank { rank: 1, sender: second_sender, receiver: second_receiver.into() },
    ];
    let [first, second] = std::thread::scope(|scope| {
        let threads = ranks.each_ref().map(|rank| scope.spawn(|| compute_gradient(Communicator(Some(rank)))));
        threads.map(|thread| thread.join().unwrap())
    });
    let expected = compute_gradient(Communicator(None));
    assert!(first == second);
    assert!((&first - &expected).norm_l2() < 1e-10 * expected.norm_l2());
    Ok(())
}
