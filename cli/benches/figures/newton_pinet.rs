//! The Newton-PINet paper's problems, beside its results.

use raphson::{Family, Method, Problem};
use serde_json::Value;

use crate::rows::{Row, get_number, parse_equation, print_header};
use crate::{Options, Outcome, TEST_SEED};

/// A file in `equations/`, the metric that the paper reports for it, the paper's value, and our training steps.
const PROBLEMS: [(&str, &str, f64, usize); 18] = [
    ("burgers", "mse", 1.79e-6, 600),
    ("klein_gordon", "mse", 2.36e-7, 50),
    ("klein_gordon_neumann", "mse", 2.34e-6, 50),
    ("klein_gordon_mixed", "mse", 4.05e-6, 50),
    ("hyperbolic_heat", "mse", 1.50e-6, 50),
    ("hyperbolic_heat_neumann", "mse", 1.80e-5, 50),
    ("hyperbolic_heat_mixed", "mse", 5.35e-5, 50),
    ("log_heat", "mse", 2.16e-6, 50),
    ("helmholtz", "mse", 1.33e-3, 100),
    ("diffusion_reaction", "mse", 1.60e-10, 50),
    ("cdr", "mse", 4.32e-5, 25),
    ("fisher", "rel_mse", 1.71e-7, 25),
    ("tanh_heat", "rel_l2", 4.0e-6, 50),
    ("allen_cahn", "rel_l2", 4.2e-7, 50),
    ("square_reaction", "rel_l2", 1.4e-4, 300),
    ("cavity", "mse", 1.67e-4, 250),
    ("kuramoto_sivashinsky", "mse", 3.45e-2, 0),
    ("kdv", "mse", 1.94e-3, 0),
];

/// For `burgers_grf`: a viscosity, the paper's relative L2 errors with labels and without, and our settings.
const VISCOSITIES: [(f64, [f64; 2], &str); 4] = [
    (0.1, [1.13e-3, 1.33e-3], SMOOTH),
    (0.01, [5.46e-4, 3.51e-3], SMOOTH),
    (0.001, [4.66e-2, 1.37e-1], WITH_SHOCKS),
    (0.0001, [9.15e-2, 2.01e-1], WITH_SHOCKS),
];
const SMOOTH: &str = "width = 512, points = 1800, time_blocks = 8, train_tasks = 12";
const WITH_SHOCKS: &str =
    "width = 896, points = 2700, time_blocks = 24, tol = 1e-2, train_tasks = 4, validation_tasks = 2, test_tasks = 16";

/// The name and source of each family that is from no paper. They have no `method` block.
const OTHER_FAMILIES: [(&str, &str); 3] = [
    ("bratu", "domain x in [0, 1], y in [0, 1]; field u; param c in [0.5, 6]; lap(u) + c*exp(u) = 0; u = 0 on boundary"),
    (
        "sine_gordon",
        "domain x in [-8, 8], t in [0, 6]; field u; param w in [0.4, 0.9]; let m = sqrt(1 - w^2)
         exact u = 4*atan(m/w*sin(w*t)*sech(m*x)); u_tt - u_xx + sin(u) = 0; u = 0 at t = 0; u_t = exact at t = 0; u = exact on boundary",
    ),
    (
        "van_der_pol",
        "domain t in [0, 20]; field y; param mu in [0.2, 2]; param a in [0.5, 2.5]
         y_tt - mu*(1 - y^2)*y_t + y = 0; y = a at t = 0; y_t = 0 at t = 0",
    ),
];

/// A model, and the paper's error to compare it with.
struct Comparison {
    row: Row,
    metric: &'static str,
    paper_error: Option<f64>,
}

/// The row of one of the paper's problems, and the paper's error.
pub fn find_paper_row(name: &str) -> Outcome<(Row, f64)> {
    let entry = PROBLEMS.into_iter().find(|&(file, ..)| file == name);
    let (_, _, paper_error, step_count) = entry.ok_or_else(|| format!("the paper has no problem `{name}`"))?;
    Ok((Row::new(name, parse_equation(name)?, Method::Newton, step_count), paper_error))
}

fn list_comparisons() -> Outcome<Vec<Comparison>> {
    let mut comparisons = Vec::new();
    for (name, metric, ..) in PROBLEMS {
        let (row, paper_error) = find_paper_row(name)?;
        comparisons.push(Comparison { row, metric, paper_error: Some(paper_error) });
    }
    for (viscosity, [labelled_error, unlabelled_error], settings) in VISCOSITIES {
        let variants = [("", "", labelled_error), (" no labels", ", labels = none", unlabelled_error)];
        for (suffix, label_setting, paper_error) in variants {
            let problem = parse_equation("burgers_grf")?.with_method(&format!("{settings}{label_setting}"))?;
            let mut row = Row::new(&format!("burgers_grf {viscosity}{suffix}"), problem, Method::Newton, 0);
            row.fixed_param = Some(("g", viscosity));
            comparisons.push(Comparison { row, metric: "rel_l2", paper_error: Some(paper_error) });
        }
    }
    for (name, source) in OTHER_FAMILIES {
        let row = Row::new(name, Problem::parse(source)?, Method::Newton, 100);
        comparisons.push(Comparison { row, metric: "rel_l2", paper_error: None });
    }
    Ok(comparisons)
}

pub fn print_table(options: &Options) -> Outcome<()> {
    let comparisons = list_comparisons()?;
    print_header(&[
        "problem",
        "error",
        "paper",
        "ours",
        "ratio",
        "at random points",
        "worst rel. L2",
        "untrained MSE",
        "steps",
        "train s",
        "MiB",
        "solve ms",
    ]);
    for comparison in comparisons.iter().filter(|comparison| comparison.row.is_selected(options)) {
        match comparison.row.measure(options) {
            Ok(measurements) => print_comparison(comparison, &measurements)?,
            Err(cause) => println!("| {} | failed: {cause} |", comparison.row.name),
        }
    }
    Ok(())
}

fn print_comparison(comparison: &Comparison, measurements: &Value) -> Outcome<()> {
    let Comparison { row, metric, paper_error } = comparison;
    let score = |key: &str| get_number(&measurements["scores"][key]);
    let history = measurements["history"].as_array().ok_or("a row has no history")?;
    let cells = [
        row.name.clone(),
        metric.to_string(),
        paper_error.map_or(String::new(), |paper_error| format!("{paper_error:.2e}")),
        format!("{:.1e}", score(metric)),
        paper_error.map_or(String::new(), |paper_error| format!("{:.2e}", paper_error / score(metric))),
        format!("{:.1e}", score(&format!("{metric}_off_grid"))),
        format!("{:.1e}", score("worst_rel_l2")),
        format!("{:.1e}", get_number(&history[0]["validation_mse"])),
        history[history.len() - 1]["step"].to_string(),
        format!("{:.0}", get_number(&measurements["seconds"])),
        format!("{:.0}", get_number(&measurements["mebibytes"])),
        format!("{:.0}", 1e3 * score("solve_one_s")),
    ];
    println!("| {} |", cells.join(" | "));
    Ok(())
}

/// One model, with both linearisations, from the paper's initial guess.
pub fn print_picard_table(options: &Options) -> Outcome<()> {
    let (row, _) = find_paper_row("burgers")?;
    let measure_mse = |linearisation: &str, step_count: usize| -> Outcome<f64> {
        let settings = format!("rows = {linearisation}, newton_steps = {step_count}, first_guess = start");
        let problem = row.problem.with_method(&settings)?;
        let model = row.load_model(options, &problem)?;
        Ok(raphson::evaluate(&model, &Family::new(&problem), TEST_SEED, &|_, _| ())?.mse)
    };
    print_header(&["steps", "Newton's MSE", "Picard's MSE"]);
    for step_count in [2, 3, 4, 5, 6, 8, 10, 12] {
        let newton_mse = measure_mse("newton", step_count)?;
        let picard_mse = measure_mse("picard", step_count)?;
        println!("| {step_count} | {newton_mse:.1e} | {picard_mse:.1e} |");
    }
    Ok(())
}
