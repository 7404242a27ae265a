//! The PIHLoRA paper's problems, and on Kovasznay flow its methods and ranks.

use raphson::Method::{self, Newton, Pihlora};

use crate::rows::{Row, get_number, parse_equation, print_header};
use crate::{Options, Outcome};

struct PaperProblem {
    /// A file in `equations/`.
    name: &'static str,
    /// The paper's MSE at rank 4.
    paper_mse: f64,
    /// Each of our runs: its method, its training steps and its settings.
    runs: &'static [(Method, usize, &'static str)],
}

const KOVASZNAY: PaperProblem = PaperProblem { name: "kovasznay", paper_mse: 4.84e-7, runs: &[(Pihlora, 2000, "")] };
const PROBLEMS: [PaperProblem; 5] = [
    KOVASZNAY,
    PaperProblem { name: "plate", paper_mse: 3.83e-5, runs: &[(Pihlora, 400, ""), (Newton, 0, "")] },
    PaperProblem {
        name: "burgers_rough",
        paper_mse: 4.74e-6,
        runs: &[(Pihlora, 6000, MANY_INITIAL_CONDITIONS), (Newton, 0, WIDE_LAYER)],
    },
    PaperProblem { name: "burgers_2d", paper_mse: 4.19e-5, runs: &[(Pihlora, 2400, "")] },
    PaperProblem { name: "maxwell", paper_mse: 8.52e-5, runs: &[(Pihlora, 5500, MANY_TASKS)] },
];
const MANY_TASKS: &str = "train_tasks = 10000, validation_tasks = 4";
const MANY_INITIAL_CONDITIONS: &str = "train_tasks = 10000, validation_tasks = 4, batch = 12, pinn_points = 450";
const WIDE_LAYER: &str =
    "depth = 1, width = 896, points = 2700, time_blocks = 24, train_tasks = 12, validation_tasks = 4";

/// The training steps at which methods and ranks are compared.
const COMPARISON_STEP_COUNT: usize = 400;
/// These bound the cost of the methods that adapt to each task.
const COMPARISON_SETTINGS: &str = "adapt_steps = 100, validation_tasks = 2, test_tasks = 6";

/// Each row, with the paper's MSE.
fn list_rows() -> Outcome<Vec<(Row, f64)>> {
    let mut rows = Vec::new();
    for PaperProblem { name, paper_mse, runs } in PROBLEMS {
        for &(method, step_count, settings) in runs {
            let problem = parse_equation(name)?.with_method(settings)?;
            rows.push((Row::new(&format!("{name} {method}"), problem, method, step_count), paper_mse));
        }
    }
    let methods = Method::NETWORKS.into_iter().filter(|&method| method != Newton).map(|method| (method, 4));
    for (method, rank) in methods.chain([1, 2, 8, 16].map(|rank| (Pihlora, rank))) {
        let problem = parse_equation(KOVASZNAY.name)?.with_method(&format!("rank = {rank}, {COMPARISON_SETTINGS}"))?;
        let row = Row::new(&format!("compared {method} rank {rank}"), problem, method, COMPARISON_STEP_COUNT);
        rows.push((row, KOVASZNAY.paper_mse));
    }
    Ok(rows)
}

pub fn print_table(options: &Options) -> Outcome<()> {
    let rows = list_rows()?;
    print_header(&["problem and method", "paper's MSE", "bare MSE", "final MSE", "train s", "bare ms", "final ms"]);
    for (row, paper_mse) in rows.iter().filter(|(row, _)| row.is_selected(options)) {
        let measurements = row.measure(options)?;
        let scores = [&measurements["bare"], &measurements["scores"]];
        let errors = scores.map(|scores| scores["mse"].as_f64().map_or(String::new(), |mse| format!("{mse:.1e}")));
        let milliseconds = scores
            .map(|scores| scores["solve_one_s"].as_f64().map_or(String::new(), |time| format!("{:.0}", 1e3 * time)));
        println!(
            "| {} | {paper_mse:.2e} | {} | {:.0} | {} |",
            row.name,
            errors.join(" | "),
            get_number(&measurements["seconds"]),
            milliseconds.join(" | ")
        );
    }
    Ok(())
}
