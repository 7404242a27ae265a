//! Newton's method on one patch, and the decisions of the adaptive solver.

use super::discretization::Discretization;
use super::linear_solver::PatchLinearSolver;
use super::newton::{StoppingCriteria, solve_newton};
use super::options::LeastSquaresOptions;
use super::solve_with_options;
use super::time_step::TimeStepController;
use crate::mesh::{Cell, Mesh};
use crate::monitor::NO_PROGRESS;
use crate::nonlinear::NewtonOptions;
use crate::problem::{Pde, Problem};

#[test]
fn newton_converges_quadratically_when_the_basis_contains_the_solution() {
    let source = "domain x in [0, 1], y in [0, 1]; field u; exact u = 1 + x^2*y - y^3
        lap(u)/4 + u*u_x - sinh(2*u) = exact; u + u^3 = exact on boundary";
    let task = Problem::parse(source).unwrap().task();
    let options = LeastSquaresOptions::default();
    let discretization = Discretization::new(&task, 1e-6, options).unwrap();
    let level = &discretization.coarse;
    let mesh = Mesh::single(Cell::bounding_box(&discretization.domain));
    let system = discretization.assemble_system(level, &mesh, None, 1e-6);
    let project_shifted_solution = |shift: f64| {
        discretization.projector.project(&mesh.bounding_boxes[0], |points| {
            points.iter().map(|&[x, y, ..]| 1.0 + x * x * y - y.powi(3) + shift).collect()
        })
    };
    let exact = system.evaluate(project_shifted_solution(0.0));
    let mut state = system.evaluate(project_shifted_solution(0.4));
    let one_full_step = StoppingCriteria {
        limits: NewtonOptions { max_iterations: 1, min_step_length: 1.0, ..NewtonOptions::default() },
        tolerance: 0.0,
        discretization_error_fraction: options.newton.discretization_error_fraction,
    };

    let history = discretization.create_scale_history();
    let mut errors = vec![0.4];
    while errors[errors.len() - 1] > 1e-13 && errors.len() < 10 {
        let mut linear_solver = PatchLinearSolver::new(&mesh, level, &history, options.linear_solver);
        solve_newton(&system, &mut state, &mut linear_solver, &one_full_step, &discretization.pole_guard);
        errors.push(system.rms_norms(&state, Some(&exact))[0]);
    }
    assert!((5..=7).contains(&errors.len()), "{errors:?}");
    assert!(errors.windows(2).all(|pair| pair[1] < 3.0 * pair[0] * pair[0] + 1e-13), "{errors:?}");
}

#[test]
fn time_steps_divide_the_distance_to_each_breakpoint_in_both_directions() {
    // The initial step is 2. It becomes 1.5 between the initial time and the first breakpoint, and then 1.25.
    let forwards = [[0.0, 1.5], [1.5, 3.0], [3.0, 4.25], [4.25, 5.5], [5.5, 6.75], [6.75, 8.0]];
    let backwards = forwards.map(|[low, high]| [8.0 - high, 8.0 - low]);
    for (initial_time, breakpoint, expected) in [(0, 3.0, forwards), (8, 5.0, backwards)] {
        let source = format!("domain t in [0, 8]; field y; y_t = y; y = 1 at t = {initial_time}");
        let task = Problem::parse(&source).unwrap().task();
        let discretization = Discretization::new(&task, 1e-6, LeastSquaresOptions::default()).unwrap();
        let mut controller = TimeStepController::new(&discretization, 0, &[breakpoint]);
        let mut intervals = Vec::new();
        while !controller.is_finished() {
            intervals.push(controller.choose_interval());
            controller.advance();
        }
        assert_eq!(intervals, expected);
    }
}

/// A steady boundary layer, which needs refinement.
const BOUNDARY_LAYER: &str = "domain x in [0, 1]; field u; u_xx/1000 + u_x = 0; u = 0 at x = 0; u = 1 at x = 1";

/// Solves `source` with modified options, and returns its shortfall.
fn solve_for_shortfall(source: &str, modify: impl FnOnce(&mut LeastSquaresOptions)) -> Option<String> {
    let mut options = LeastSquaresOptions::default();
    modify(&mut options);
    let task = Problem::parse(source).unwrap().task();
    solve_with_options(&task, 1e-6, None, NO_PROGRESS, options).unwrap().0.shortfall
}

#[track_caller]
fn assert_shortfall_contains(source: &str, modify: impl FnOnce(&mut LeastSquaresOptions), expected: &str) {
    let shortfall = solve_for_shortfall(source, modify).expect("the solve must miss its tolerance");
    assert!(shortfall.contains(expected), "{shortfall}");
}

#[test]
fn shortfall_names_the_limit_that_ended_refinement() {
    let source = BOUNDARY_LAYER;
    assert_eq!(solve_for_shortfall(source, |_| ()), None);
    // The first pass has 80% of the budget.
    assert_shortfall_contains(source, |options| options.budget.max_flops = 1e7, "limit of 8.0e6 operations");
    assert_shortfall_contains(source, |options| options.refinement.max_patches = 2, "limit of 2 patches");
    assert_shortfall_contains(source, |options| options.refinement.max_rounds = 2, "limit of 2 refinement rounds");
    assert_shortfall_contains(source, |options| options.refinement.min_patch_width = 1e30, "limit of the patch width");
    assert_shortfall_contains(source, |options| options.discretization.max_slab_bytes = 1.0, "memory limit");
}

#[test]
fn shortfall_in_time_stepping_names_the_time_step() {
    let source = "domain t in [0, 1]; field y; y_t = y; y = 1 at t = 0";
    assert_shortfall_contains(source, |options| options.budget.max_flops = 1e7, "with 1 patch and time step 2.5e-1");
}

#[test]
fn shortfall_names_the_newton_status() {
    let source = "domain x in [0, 1]; field u; u_xx + 3*exp(u) = 0; u = 0 on boundary";
    let limit_iterations = |options: &mut LeastSquaresOptions| {
        options.newton.steady.max_iterations = 1;
        options.recovery.max_steady_failures = 1;
    };
    assert_shortfall_contains(source, limit_iterations, "does not converge: it reached the iteration limit");
}
