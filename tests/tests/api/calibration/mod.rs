//! The promise of exit 0 and the error estimator's calibration, on seeded problems with closed-form solutions.
//!
//! `cargo test --release -p raphson-tests --test api calibration -- --nocapture` prints each error and estimate, and
//! `--ignored` runs a thousand further problems.

mod hazards;
mod manufactured;

use std::ops::Range;

use raphson::{Error, Problem};
use raphson_tests::{ROUNDING_ERROR, sample_points};
use rayon::prelude::*;

type ExactField = dyn Fn(&[f64]) -> f64;

/// What a solve may report.
enum Expected {
    /// The first field at a point.
    Solution(Box<ExactField>),
    /// The problem has no solution or many, and the message must say so.
    IllPosed,
}

struct Case {
    source: String,
    bounds: Vec<[f64; 2]>,
    expected: Expected,
}

enum Outcome {
    /// The estimate divided by the true error.
    Solved {
        effectivity: f64,
    },
    Unsolved,
    Refused,
    /// A false success or a false diagnosis.
    Wrong,
}

/// The L2 error relative to the variation of `expected`.
fn compute_error(actual: impl Iterator<Item = f64>, expected: &[f64]) -> f64 {
    let mean = expected.iter().sum::<f64>() / expected.len() as f64;
    let squared_error: f64 = actual.zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    (squared_error / expected.iter().map(|expected| (expected - mean).powi(2)).sum::<f64>()).sqrt()
}

fn run_case(case: &Case) -> (Outcome, String) {
    let problem = Problem::parse(&case.source).unwrap_or_else(|error| panic!("{error}"));
    match (raphson::solve(&problem), &case.expected) {
        (Ok(solution), Expected::Solution(evaluate_exact)) => {
            let points = sample_points(&problem, &case.bounds, 3000);
            let expected: Vec<_> = points.iter().map(evaluate_exact).collect();
            let actual = solution.values(&points).unwrap().into_iter().step_by(problem.fields().len());
            let error = compute_error(actual, &expected);
            let estimate = solution.error_estimate();
            let is_true = estimate <= solution.tol() && error <= 10.0 * estimate.max(ROUNDING_ERROR);
            let summary = format!("tol {:.0e}, error {error:.1e}, estimate {estimate:.1e}", solution.tol());
            (if is_true { Outcome::Solved { effectivity: estimate / error } } else { Outcome::Wrong }, summary)
        }
        (Ok(solution), Expected::IllPosed) => (Outcome::Wrong, format!("{solution:?}")),
        (Err(Error::NotConverged(best)), expected) => {
            let message = best.shortfall().unwrap().to_owned();
            let says_ill_posed = ["there are many", "no solution meets"].iter().any(|words| message.contains(words));
            let outcome = match expected {
                Expected::IllPosed if says_ill_posed => Outcome::Refused,
                Expected::Solution(_) if !says_ill_posed && !message.contains("blows up") => Outcome::Unsolved,
                _ => Outcome::Wrong,
            };
            (outcome, message)
        }
        (Err(error), _) => panic!("{error}"),
    }
}

/// Asserts that no report is false and that 95% of the solvable problems are solved. Returns the effectivity indices in
/// ascending order.
fn measure_effectivities(seeds: Range<usize>, sample_case: fn(usize) -> Case) -> Vec<f64> {
    let run_seed = |seed: usize| {
        let case = sample_case(seed);
        let start = std::time::Instant::now();
        let (outcome, summary) = run_case(&case);
        let seconds = start.elapsed().as_secs_f64();
        match outcome {
            Outcome::Wrong => println!("{seed}: WRONG in {seconds:.2} s: {summary}\n{}", case.source),
            Outcome::Unsolved => println!("{seed}: UNSOLVED in {seconds:.2} s: {summary}\n{}", case.source),
            _ => println!("{seed}: in {seconds:.2} s: {summary}"),
        }
        outcome
    };
    let outcomes: Vec<_> = seeds.into_par_iter().with_max_len(1).map(run_seed).collect();
    let count = |matches: fn(&&Outcome) -> bool| outcomes.iter().filter(matches).count();
    let wrong_count = count(|outcome| matches!(outcome, Outcome::Wrong));
    let unsolved_count = count(|outcome| matches!(outcome, Outcome::Unsolved));
    let get_effectivity =
        |outcome: &Outcome| if let Outcome::Solved { effectivity } = outcome { Some(*effectivity) } else { None };
    let mut effectivities: Vec<_> = outcomes.iter().filter_map(get_effectivity).collect();
    effectivities.sort_by(f64::total_cmp);
    let solved_count = effectivities.len();
    println!(
        "{solved_count} solved, {unsolved_count} unsolved, {} refused, {wrong_count} wrong; estimate over error: minimum \
         {:.2}, median {:.1}",
        count(|outcome| matches!(outcome, Outcome::Refused)),
        effectivities[0],
        effectivities[solved_count / 2]
    );
    assert_eq!(wrong_count, 0);
    assert!(unsolved_count * 20 <= solved_count + unsolved_count);
    effectivities
}

#[test]
fn estimate_bounds_the_error_of_two_problems_per_template() {
    measure_effectivities(0..2 * manufactured::TEMPLATE_COUNT, manufactured::sample_case);
}

#[test]
fn no_report_is_false_on_three_problems_per_hazard() {
    measure_effectivities(0..3 * hazards::KIND_COUNT, hazards::sample_case);
}

/// The estimator's constants were fitted to seeds below 3000.
#[test]
fn estimate_is_calibrated_on_two_hundred_held_out_problems() {
    let effectivities = measure_effectivities(3000..3200, manufactured::sample_case);
    let median = effectivities[effectivities.len() / 2];
    assert!(effectivities[0] >= 0.5, "an estimate is only {} times its error", effectivities[0]);
    assert!(median < 10.0, "the median estimate is {median} times its error");
}

/// Every kind of both families, equally often. `docs/figures.md` reports the result. `FIRST_SEED` selects other problems.
#[test]
#[ignore = "takes minutes"]
fn no_report_is_false_on_a_thousand_fresh_problems() {
    let sample_case = |seed: usize| {
        let kind_count = manufactured::TEMPLATE_COUNT + hazards::KIND_COUNT;
        match (seed % kind_count).checked_sub(hazards::KIND_COUNT) {
            Some(template) => manufactured::sample_case(seed * manufactured::TEMPLATE_COUNT + template),
            None => hazards::sample_case(seed * hazards::KIND_COUNT + seed % kind_count),
        }
    };
    let first_seed = std::env::var("FIRST_SEED").map_or(30_000, |seed| seed.parse().unwrap());
    let effectivities = measure_effectivities(first_seed..first_seed + 1000, sample_case);
    assert!(effectivities[effectivities.len() / 2] < 10.0);
}
