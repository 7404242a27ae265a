//! Tests of the methods' descriptions, of each hypernetwork's gradient, and of the selection of the correction.

use super::batch::Batch;
use super::correction::select_correction;
use super::description::{LossSource, MethodDescription, StageKind};
use super::options::HypernetOptions;
use super::validation::LabelScorer;
use super::{HypernetState, HypernetTrainer};
use crate::backend::Device;
use crate::comm::Communicator;
use crate::error::Result;
use crate::model::{LossAndGradient, Method, NewtonSettings};
use crate::monitor::NO_PROGRESS;
use crate::problem::Problem;
use crate::train::family::Family;
use crate::train::run::{TrainOptions, Trainer};

/// The system is linear, so the row scales are constant, as the gradient assumes.
const LINEAR_SYSTEM: &str = "domain x in [0, 2], t in [0, 1]; field u, v; param c in [1, 2]; exact [u, v] = [sin(pi*x + c*t), 2 + cos(pi*x)*t]
    u_t + c*v_x - 0.1*u_xx = exact; v_t - u - v_xx = exact; [u, v] = exact at t = 0; periodic x
    method { pinn_width = 5, pinn_depth = 2, pinn_points = 90, hyper_widths = [4, 3], rank = 2, train_tasks = 3, adapt_steps = 2 }";

/// Inference and the dataset read the predicates of `Method`, so the descriptions must agree with them.
#[test]
fn descriptions_agree_with_method_predicates() {
    for method in Method::NETWORKS.into_iter().filter(|&method| method != Method::Newton) {
        let description = MethodDescription::new(method, &HypernetOptions::default());
        let has_stage = |kind| description.stages.iter().any(|stage| stage.kind == kind);
        let loss_source = description.hypernetwork.as_ref().map(|hypernetwork| hypernetwork.loss_source);
        assert_eq!(loss_source.is_some(), method.has_hypernetwork(), "{method}");
        assert_eq!(loss_source == Some(LossSource::Labels), method.learns_from_labels(), "{method}");
        assert_eq!(loss_source == Some(LossSource::Physics), method.needs_only_residuals(), "{method}");
        assert_eq!(has_stage(StageKind::Hypernetwork), loss_source.is_some(), "{method}");
        assert_eq!(has_stage(StageKind::Teachers), loss_source.is_some_and(LossSource::uses_teachers), "{method}");
    }
}

fn run_all_steps(method: Method, device: Device, settings: &str) -> Result<(HypernetTrainer, HypernetState)> {
    let family = Family::new(&Problem::parse(LINEAR_SYSTEM)?.with_method(settings)?);
    let options = TrainOptions { method, device, steps: Some(4), ..TrainOptions::default() };
    let trainer = HypernetTrainer::prepare(&family, &options)?;
    let mut state = trainer.create_state()?;
    for index in 0..trainer.context.description.step_count() {
        trainer.step(&mut state, index, Communicator::default())?;
    }
    Ok((trainer, state))
}

fn evaluate_fixed_batch(trainer: &HypernetTrainer, state: &HypernetState) -> Result<LossAndGradient> {
    let batch = Batch { task_indices: vec![1, 2], point_set_index: 0 };
    let stage = trainer.hypernetwork.as_ref().unwrap();
    stage.compute_gradient(&trainer.context, state, &batch, Communicator::default())
}

crate::backend::on_each_device!(gradients_agree_with_differences);

fn gradients_agree_with_differences(device: Device) -> Result<()> {
    const STEP: f64 = 1e-6;
    for method in Method::NETWORKS.into_iter().filter(|method| method.has_hypernetwork()) {
        let (trainer, mut state) = run_all_steps(method, device, "precision = double")?;
        let gradient = evaluate_fixed_batch(&trainer, &state)?.gradient;
        assert!(gradient[gradient.len() - 1].norm_l2() > 1e-3);

        let (single_trainer, _) = run_all_steps(method, device, "precision = single")?;
        let single_gradient = evaluate_fixed_batch(&single_trainer, &state)?.gradient;
        for (double, single) in gradient.iter().zip(single_gradient) {
            assert!((double - single).norm_l2() <= 1e-2 * double.norm_l2(), "{method} in single precision");
        }

        // The teachers' values depend on the base network, which is frozen, so the gradient omits that dependence.
        let first_layer = if method == Method::Poi { trainer.context.base_layer_count() } else { 0 };
        for (index, layer_gradient) in gradient.iter().enumerate().skip(first_layer) {
            let entry = (layer_gradient.nrows() / 2, index % layer_gradient.ncols());
            let mut compute_log_loss = |perturbation: f64| -> Result<f64> {
                state.layers[index][entry] += perturbation;
                let loss = evaluate_fixed_batch(&trainer, &state)?.loss;
                state.layers[index][entry] -= perturbation;
                Ok(loss.ln())
            };
            let expected = (compute_log_loss(STEP)? - compute_log_loss(-STEP)?) / (2.0 * STEP);
            let actual = layer_gradient[entry];
            assert!(
                (actual - expected).abs() < 1e-4 * expected.abs() + 1e-7,
                "{method}, layer {index}: the gradient is {actual}, the central difference {expected}"
            );
        }
    }
    Ok(())
}

const NONLINEAR_PROBLEM: &str = "domain x in [-1, 1]; field u; param k = 1.5 in [1, 2]; exact u = tanh(k*x)
    u_xx = 2*k^2*u*(u^2 - 1); u = exact on boundary
    method { train_tasks = 4, validation_tasks = 3, pinn_width = 16, pinn_depth = 2, pinn_points = 120, hyper_widths = [8] }";

#[test]
fn reported_metrics_are_those_of_the_returned_newton_settings() -> Result<()> {
    let family = Family::new(&Problem::parse(NONLINEAR_PROBLEM)?);
    let options = TrainOptions { method: Method::Tsb, device: Device::Cpu, steps: Some(40), ..TrainOptions::default() };
    let mut trainer = HypernetTrainer::prepare(&family, &options)?;
    let mut state = trainer.create_state()?;
    for index in 0..trainer.context.description.step_count() {
        trainer.step(&mut state, index, Communicator::default())?;
    }
    // The first limit accepts the settings for the corrected error, and the second rejects them.
    for (max_error_growth, keeps_candidate_settings) in [(f64::INFINITY, false), (0.0, true)] {
        trainer.context.options.correction.max_error_growth = max_error_growth;
        let model = trainer.validate(&mut state)?;
        let layout = &trainer.context.layout;
        let validation_set = trainer.validator.validation_set();
        let selected = select_correction(&trainer.context, validation_set, model, NO_PROGRESS)?;
        let parameters = &selected.parameters;
        let adapter = parameters.adapter.as_ref().unwrap();
        assert!(adapter.applies_newton_correction);
        let candidate_error = trainer.context.options.correction.expected_error_ratio * adapter.bare_error;
        assert_eq!(parameters.newton == NewtonSettings::for_error(candidate_error), keeps_candidate_settings);

        let task_layers = adapter.compute_task_layers(parameters, &layout.assembler, &validation_set.tasks)?;
        let metrics = LabelScorer { layout, validation_set, task_layers: &task_layers }.score_corrected(parameters)?;
        assert_eq!(metrics.mse, selected.mse);
        assert_eq!(metrics.worst_error, parameters.worst_validation_error);
    }
    Ok(())
}
