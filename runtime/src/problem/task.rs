//! One member of a family: a problem with values for its params and inputs.

use std::path::Path;
use std::sync::Arc;

use raphson_dsl::{Diagnostic, Domain, Formula, InputCall, Inputs, Interval, Point, Program, Span, format_number};

use super::compiled::Problem;
use super::input_functions::{FourierSeries, Spline};
use super::points::Points;
use super::task_list::TaskList;
use crate::error::{Error, Result};

/// A value that converts to a task: a struct from `pde!`, a [`Problem`] with its defaults, or a [`Task`].
pub trait Pde {
    fn task(&self) -> Task;
}

/// A problem with values for its params and inputs.
#[derive(Clone, Debug)]
pub struct Task {
    pub(crate) problem: Problem,
    /// NaN where a param has no value yet.
    pub(crate) params: Vec<f64>,
    /// `None` where an input has the problem's default.
    pub(crate) inputs: Vec<Option<Arc<InputValue>>>,
    pub(crate) measurements: Option<Arc<Measurements>>,
}

/// Labels that the user supplies for a task.
#[derive(Debug)]
pub(crate) struct Measurements {
    pub points: Arc<[Point]>,
    /// Every component at each point, with NaN for a missing value.
    pub values: Vec<f64>,
}

/// An input's value.
#[derive(Debug)]
pub(crate) enum InputValue {
    Formula(Formula),
    Table(Spline),
    Series(FourierSeries),
}

impl Pde for Task {
    fn task(&self) -> Task {
        self.clone()
    }
}

impl Pde for Problem {
    fn task(&self) -> Task {
        let program = self.program();
        let params = program.params.iter().map(|param| param.default.unwrap_or(f64::NAN)).collect();
        Task { problem: self.clone(), params, inputs: vec![None; program.inputs.len()], measurements: None }
    }
}

impl Task {
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The params' values, in the order of [`Problem::params`].
    pub fn params(&self) -> &[f64] {
        &self.params
    }

    /// Sets a param.
    pub fn with(mut self, name: &str, value: f64) -> Result<Self> {
        let name = raphson_dsl::normalise(name);
        let Some(index) = self.program().params.iter().position(|param| param.name == name) else {
            return Err(self.unknown_name_error(&name));
        };
        if !value.is_finite() {
            return Err(Error::Input(format!("the param `{name}` must be a finite number, not {value}")));
        }
        self.params[index] = value;
        Ok(self)
    }

    /// Sets a param or an input from text: a constant such as `0.01/pi`, or a formula such as `sin(pi*x)`.
    pub fn with_text(mut self, name: &str, text: &str) -> Result<Self> {
        let render_error =
            |diagnostic: Diagnostic| Error::Problem(diagnostic.render(text, &format!("the value of {name}")));
        let Some(index) = self.find_input(name) else {
            // Reports an unknown `name` before any error in `text`.
            self = self.with(name, 0.0)?;
            return self.with(name, raphson_dsl::constant(text).map_err(render_error)?);
        };
        let formula = raphson_dsl::formula(self.program(), index, text).map_err(render_error)?;
        self.inputs[index] = Some(Arc::new(InputValue::Formula(formula)));
        Ok(self)
    }

    /// Sets an input from a table with a column for its argument and one for its value.
    pub fn with_table(mut self, name: &str, path: impl AsRef<Path>) -> Result<Self> {
        let index = self
            .find_input(name)
            .ok_or_else(|| Error::Input(format!("`{name}` is not an input, so it takes no table")))?;
        let spline = Spline::read(&self.program().inputs[index], path.as_ref(), &self.problem)?;
        self.inputs[index] = Some(Arc::new(InputValue::Table(spline)));
        Ok(self)
    }

    /// Attaches labels for training. `values` has the layout of `Solution::values`,
    /// with NaN for a missing value.
    pub fn with_labels(mut self, points: &Points, values: Vec<f64>) -> Result<Self> {
        points.check(&self)?;
        let point_count = points.points.len();
        let component_count = self.program().components.len();
        if values.len() != point_count * component_count || !values.iter().any(|value| value.is_finite()) {
            return Err(Error::Input(format!(
                "labels need {component_count} values at each of their {point_count} points, not all of them NaN"
            )));
        }
        self.measurements = Some(Arc::new(Measurements { points: points.points.clone(), values }));
        Ok(self)
    }

    /// One task per row of a table with a column per param. Params with no column keep this task's values.
    pub fn each_row(&self, path: impl AsRef<Path>) -> Result<Vec<Task>> {
        Ok(TaskList::read(self, path)?.iter().collect())
    }

    fn find_input(&self, name: &str) -> Option<usize> {
        self.program().inputs.iter().position(|input| input.name == raphson_dsl::normalise(name))
    }

    fn unknown_name_error(&self, name: &str) -> Error {
        let inputs = self.program().inputs.iter().map(|input| input.name.as_str());
        let names: Vec<_> = self.problem.params().into_iter().chain(inputs).collect();
        Error::Input(match names.as_slice() {
            _ if self.find_input(name).is_some() => format!("`{name}` is an input: give it a formula, not a number"),
            [] => format!("cannot set `{name}`: the problem has no params or inputs"),
            _ => format!("cannot set `{name}`: the problem's params and inputs are {}", names.join(", ")),
        })
    }

    /// The same task with all its params replaced.
    pub(crate) fn with_params(&self, params: &[f64]) -> Self {
        Self { params: params.to_vec(), ..self.clone() }
    }

    pub(crate) fn program(&self) -> &Program {
        self.problem.program()
    }

    /// Formats the params for a message: `a = 1, b = 2`.
    pub(crate) fn format_params(&self) -> String {
        let pairs = self.problem.params().into_iter().zip(&self.params);
        pairs.map(|(name, &value)| format!("{name} = {}", format_number(value))).collect::<Vec<_>>().join(", ")
    }

    /// The task's geometry. Fails if a param or input has no value.
    pub(crate) fn domain(&self) -> Result<Domain<'_>> {
        let problem = &self.problem;
        let program = self.program();
        if program.is_operator {
            let hint = "declare a `domain` and the `field`s, and add conditions";
            return Err(problem.diagnostic_error(
                program.equations().residuals[0],
                "an operator has no domain to be solved on",
                hint,
            ));
        }
        problem.data()?;
        if let Some((name, span)) = self.find_unset_name() {
            return Err(problem.diagnostic_error(
                span,
                format!("`{name}` has no value"),
                format!("give it a default, or set it: `--set {name}=...`"),
            ));
        }
        Domain::new(program, &self.params, self).map_err(|diagnostic| problem.render_diagnostics(&[diagnostic]))
    }

    /// The name and declaration of the first param or input that has no value.
    fn find_unset_name(&self) -> Option<(&str, Span)> {
        let program = self.program();
        for (param, value) in program.params.iter().zip(&self.params) {
            if !value.is_finite() {
                return Some((&param.name, param.span));
            }
        }
        for (input, value) in program.inputs.iter().zip(&self.inputs) {
            if value.is_none() && input.default.is_none() && input.table.is_none() {
                return Some((&input.name, input.span));
            }
        }
        None
    }

    /// The geometry, after the compiler's checks that depend on this task's values.
    pub(crate) fn checked_domain(&self) -> Result<Domain<'_>> {
        let domain = self.domain()?;
        let program = self.program();
        let mut diagnostics = if program.geometry().any(|tape| tape.varies_by_task()) {
            domain.geometry_diagnostics()
        } else {
            Vec::new()
        };
        for (index, input) in program.inputs.iter().enumerate() {
            let Some(formula) = self.formula(index) else { continue };
            for diagnostic in domain.crossing_diagnostics(&formula.crossings) {
                diagnostics.push(Diagnostic { span: input.span, ..diagnostic });
            }
        }
        if diagnostics.is_empty() { Ok(domain) } else { Err(self.problem.render_diagnostics(&diagnostics)) }
    }

    /// The formula of `input`, set or default. `None` if its value is of another kind.
    pub(crate) fn formula(&self, input: usize) -> Option<&Formula> {
        match self.inputs[input].as_deref() {
            None => self.program().inputs[input].default.as_ref(),
            Some(InputValue::Formula(formula)) => Some(formula),
            Some(_) => None,
        }
    }

    /// The spline of `input`, set or default. `None` if its value is of another kind.
    pub(crate) fn spline(&self, input: usize) -> Option<&Spline> {
        match self.inputs[input].as_deref() {
            None => self.problem.data().ok()?.splines[input].as_ref(),
            Some(InputValue::Table(spline)) => Some(spline),
            Some(_) => None,
        }
    }

    /// The peaks, switches and poles of each constraint, with those of this task's inputs.
    pub(crate) fn find_features(&self) -> Vec<raphson_dsl::ConstraintFeatures> {
        let is_table: Vec<_> = (0..self.inputs.len()).map(|input| self.spline(input).is_some()).collect();
        raphson_dsl::find_features(self.program(), &self.list_formulas(), &is_table)
    }

    /// The positions along `axis` that divide the tables of that coordinate into pieces that are smooth to `tol`.
    pub(crate) fn find_table_breakpoints(&self, axis: usize, tol: f64) -> Vec<f64> {
        let inputs = self.program().inputs.iter().enumerate();
        let along_axis = inputs.filter(|(_, input)| input.formals[0].1 == Some(axis));
        along_axis.filter_map(|(index, _)| self.spline(index)).flat_map(|spline| spline.find_breakpoints(tol)).collect()
    }

    /// The weak form, with the features of this task's input formulas among its level sets.
    pub(crate) fn derive_weak_form(&self) -> Result<raphson_dsl::WeakForm, raphson_dsl::NoWeakForm> {
        self.problem.recompile().expect("the problem's text has compiled before").into_weak_form(&self.list_formulas())
    }

    /// [`Self::formula`] of each input.
    pub(crate) fn list_formulas(&self) -> Vec<Option<&Formula>> {
        (0..self.inputs.len()).map(|input| self.formula(input)).collect()
    }
}

impl Inputs for Task {
    fn call(&self, InputCall { input, orders, .. }: InputCall, arguments: Point) -> f64 {
        match (self.inputs[input].as_deref(), self.formula(input)) {
            (Some(InputValue::Series(series)), _) => series.derivative(orders.total(), arguments[0]),
            (_, Some(formula)) => formula.value(orders, arguments, &self.params),
            _ => self.spline(input).map_or(f64::NAN, |spline| spline.derivative(orders.total(), arguments[0])),
        }
    }

    fn compute_bounds(&self, call: InputCall, argument: Interval) -> Interval {
        self.spline(call.input).map_or(Interval::ENTIRE, |spline| spline.compute_bounds(call.orders.total(), argument))
    }
}
