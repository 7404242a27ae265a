//! The methods that give each task a network, against closed forms.

use std::f64::consts::TAU;

use raphson::{Method, Model, Pde, Problem};
use raphson_tests::assert_error_within_estimate;
use rayon::prelude::*;

use crate::support::{
    HELD_OUT_K, SYMMETRIC_INTERVAL, UNIT_INTERVAL, measure_kink_error, measure_prediction_error, parse_kink,
    task_with_k, train_model,
};

#[test]
fn every_method_predicts_and_newton_steps_improve_the_prediction() {
    let problem = parse_kink("pinn_width = 32");
    Method::NETWORKS.into_par_iter().filter(|&method| method != Method::Newton).for_each(|method| {
        let model_bytes = train_model(&problem, method, 1500).to_bytes();
        let load_model = || Model::from_bytes(&model_bytes, &problem).unwrap();
        let model = load_model();
        assert_eq!(model.method(), method);

        // A plain PINN solves only the default task. At `HELD_OUT_K` the unadapted base network has an error of 0.1.
        let k = if method == Method::Pinn { 1.5 } else { HELD_OUT_K };
        let bare_error = measure_kink_error(&load_model().bare().unwrap(), k);
        let corrected_error = measure_kink_error(&model, k);
        assert!(
            bare_error < 2e-2 && corrected_error < 1e-5,
            "{method}: bare {bare_error:e}, corrected {corrected_error:e}"
        );
        let solution = model.solve(&task_with_k(&problem, k)).unwrap();
        assert_error_within_estimate(&solution, &[SYMMETRIC_INTERVAL], |point| vec![(k * point[0]).tanh()]);
    });
}

#[test]
fn bare_prediction_outside_the_training_range_is_replaced_by_the_full_solve() {
    let problem = parse_kink("");
    let model = train_model(&problem, Method::Pihlora, 200).bare().unwrap();
    let solution = model.solve(&task_with_k(&problem, 2.6)).unwrap();
    assert_error_within_estimate(&solution, &[SYMMETRIC_INTERVAL], |point| vec![(2.6 * point[0]).tanh()]);
    assert!(solution.newton_steps() > 0);
}

#[test]
fn hypernetwork_reads_an_input_at_its_sensors() {
    let source = "domain x in [0, 1]; field u; input f(x) in fourier(terms = 2, amplitude = [0.5, 1], modes = {1})
        u - u_xx/40 = f; periodic x
        method { train_tasks = 128, pinn_width = 16, pinn_depth = 2, pinn_points = 120, hyper_widths = 16, sensors = 8 }";
    let problem = Problem::parse(source).unwrap();
    let model = train_model(&problem, Method::Tsb, 4000).bare().unwrap();
    let task = problem.task().with_text("f", "cos(2*pi*x)").unwrap();
    let reference = |point: &[f64]| vec![(TAU * point[0]).cos() / (1.0 + TAU * TAU / 40.0)];
    let error = measure_prediction_error(&model, &task, &[UNIT_INTERVAL], reference);
    assert!(error < 0.05, "{error:e}");
}

#[test]
fn hypernetwork_learns_a_high_task_dependent_frequency() {
    let source =
        "domain x in [-1, 1]; field u; param k = 25 in [20, 30]; u - u_xx/k^2 = 2*sin(k*x); u = sin(k*x) on boundary
        method { pinn_width = 24, pinn_depth = 2, pinn_points = 180, hyper_widths = [16, 16], validation_tasks = 3 }";
    let problem = Problem::parse(source).unwrap();
    let model = train_model(&problem, Method::Pihlora, 1500).bare().unwrap();
    let task = task_with_k(&problem, 28.7);
    let error = measure_prediction_error(&model, &task, &[SYMMETRIC_INTERVAL], |point| vec![(28.7 * point[0]).sin()]);
    assert!(error < 0.05, "{error:e}");
}
