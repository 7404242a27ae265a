//! The output columns of a solution: its fields, and expressions in them.

use raphson_dsl::{Op, Point, PointWithNormal, Program, StateVariable, Tape, Var};

use super::expression::{Expression, PointValues, measure_field_sizes};
use super::levels::Approximation;
use super::outputs::{Estimate, MIN_RELATIVE_ERROR, list_neighbours};
use super::solution::Solution;
use crate::error::{Error, Result};
use crate::problem::{Points, Problem, Task};

/// At this few points, two approximations may agree by chance, so they are also compared around each.
const MAX_POINTS_WITH_NEIGHBOURS: usize = 16;

/// A problem's fields, followed by expressions, each as one or more named columns.
#[derive(Clone, Debug)]
pub struct Quantities {
    fingerprint: String,
    names: Vec<String>,
    /// The columns of each real expression with two or three components.
    pub(crate) vector_columns: Vec<std::ops::Range<usize>>,
    /// One per column after those of the fields.
    expressions: Vec<Expression>,
}

impl Quantities {
    /// An expression is a derivative (`u_x`), a `let`, or any formula in those. A vector `U` gives the columns `U.0`,
    /// `U.1`, and a complex `h` gives `h.re` and `h.im`.
    pub fn new(problem: &Problem, expressions: &[impl AsRef<str>]) -> Result<Self> {
        let mut names: Vec<_> = problem.fields().into_iter().map(str::to_owned).collect();
        let mut compiled = Vec::new();
        let mut vector_columns = Vec::new();
        for expression in expressions {
            let expression = expression.as_ref().trim();
            let tapes = raphson_dsl::quantity(problem.source(), expression)
                .map_err(|diagnostic| Error::Problem(diagnostic.render(expression, "the quantity")))?;
            let first_column = names.len();
            let is_vector = matches!(tapes.len(), 2 | 3) && tapes.iter().all(|(suffix, _)| suffix.len() == ".0".len());
            for (suffix, tape) in tapes {
                if calls_unavailable_derivative(problem.program(), &tape) {
                    return Err(Error::Input(format!(
                        "`{expression}` needs a derivative of an input that the problem does not take"
                    )));
                }
                let name = format_column_name(expression) + &suffix;
                if !names.contains(&name) && !problem.coordinates().contains(&name.as_str()) {
                    names.push(name);
                    compiled.push(Expression::new(&tape));
                }
            }
            vector_columns.extend(Some(first_column..names.len()).filter(|columns| is_vector && columns.len() > 1));
        }
        Ok(Self { fingerprint: problem.program().fingerprint.clone(), names, vector_columns, expressions: compiled })
    }

    /// The column names.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// Evaluates one column per name at `points`.
    pub fn at(&self, solution: &Solution, points: &Points) -> Result<Vec<Vec<f64>>> {
        self.check_solution(solution)?;
        points.check(&solution.task)?;
        Ok(self.evaluate_columns(solution, &points.points))
    }

    /// Fails unless `solution` is of the problem that these quantities were compiled for.
    pub(crate) fn check_solution(&self, solution: &Solution) -> Result<()> {
        self.check_task(&solution.task)
    }

    fn check_task(&self, task: &Task) -> Result<()> {
        if task.program().fingerprint != self.fingerprint {
            return Err(Error::Input("these quantities belong to another problem".to_owned()));
        }
        Ok(())
    }

    /// [`Self::at`], without its checks.
    pub(crate) fn evaluate_columns(&self, solution: &Solution, points: &[Point]) -> Vec<Vec<f64>> {
        let domain = solution.task.domain().expect("a task that has been solved has a domain");
        let nodes: Vec<_> = points.iter().map(|&point| point.into()).collect();
        let mut values = PointValues::new(&domain, &solution.function, &[], &nodes);
        let derived: Vec<_> = self.expressions.iter().map(|expression| expression.evaluate(&mut values)).collect();
        let take_field = |component| std::mem::take(values.get_column(Var::State(StateVariable::value(component))));
        (0..solution.function.component_count).map(take_field).chain(derived).collect()
    }

    pub(crate) fn has_expressions(&self) -> bool {
        !self.expressions.is_empty()
    }

    /// The name and root mean square of each expression at `points`, or else on the task's grid. Its error is `share`
    /// times that of its difference from `comparison`. A point at which an expression is not finite is left out.
    pub(super) fn estimate_errors(
        &self,
        task: &Task,
        [approximation, comparison]: [&Approximation; 2],
        share: f64,
        points: Option<&Points>,
    ) -> Result<Vec<(&str, Estimate)>> {
        if self.expressions.is_empty() {
            return Ok(Vec::new());
        }
        self.check_task(task)?;
        let domain = task.domain()?;
        let points = points.map_or_else(|| Points::grid(task), |points| points.check(task).map(|()| points.clone()))?;
        let mut nodes: Vec<PointWithNormal> = points.points.iter().map(|&point| point.into()).collect();
        let point_count = nodes.len();
        if point_count <= MAX_POINTS_WITH_NEIGHBOURS {
            let neighbours = nodes.iter().flat_map(|&node| list_neighbours(&domain, approximation, node));
            nodes.extend(neighbours.collect::<Vec<_>>());
        }
        let functions = [&approximation.function, &comparison.function];
        let times = domain.program.time.map(|time| nodes.iter().map(move |node| node.point[time]));
        let only_time =
            times.and_then(|times| times.clone().next().filter(|&first| times.clone().all(|time| time == first)));
        let field_sizes = measure_field_sizes(&domain, functions, only_time);
        let [mut values, mut compared] = functions.map(|function| PointValues::new(&domain, function, &[], &nodes));
        let names = &self.names[self.names.len() - self.expressions.len()..];
        let mut estimates = Vec::new();
        for (name, expression) in names.iter().zip(&self.expressions) {
            let column = expression.evaluate(&mut values);
            let differences = column.iter().zip(expression.evaluate(&mut compared)).map(|(value, other)| value - other);
            let terms = expression.measure_terms(&mut values, &expression.differentiate(), &field_sizes);
            let term_size = compute_finite_rms(terms.into_iter());
            let error = share * compute_finite_rms(differences) + MIN_RELATIVE_ERROR * term_size;
            let value = compute_finite_rms(column.into_iter().take(point_count));
            estimates.push((name.as_str(), Estimate { value, error, term_size }));
        }
        Ok(estimates)
    }
}

fn compute_finite_rms(values: impl Iterator<Item = f64>) -> f64 {
    let squares: Vec<_> = values.filter(|value| value.is_finite()).map(|value| value * value).collect();
    (squares.iter().sum::<f64>() / squares.len().max(1) as f64).sqrt()
}

/// Whether `tape` calls a derivative of an input function that was not compiled with `program`.
fn calls_unavailable_derivative(program: &Program, tape: &Tape) -> bool {
    tape.steps.iter().any(|instruction| match instruction.op {
        Op::Input(call) => {
            program.inputs[call.input].required_derivatives.iter().all(|&(orders, _)| orders != call.orders)
        }
        _ => false,
    })
}

fn format_column_name(expression: &str) -> String {
    // A spreadsheet evaluates a header that starts with a sign as a formula.
    if expression.starts_with(['-', '+']) {
        format!("({expression})")
    } else {
        expression.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}
