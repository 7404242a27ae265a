//! The contents of the data files that a problem names: input tables and observations.

use std::path::Path;

use raphson_dsl::{Point, Span};

use super::compiled::Problem;
use super::input_functions::Spline;
use crate::error::{Error, Result};
use crate::table::{ColumnSelection, Table};

#[derive(Debug)]
pub(crate) struct ProblemData {
    /// One entry per input: the interpolant of its table, if it has one.
    pub splines: Vec<Option<Spline>>,
    pub observations: Vec<ObservationData>,
}

/// Measurements of one component.
#[derive(Debug)]
pub(crate) struct ObservationData {
    pub component: usize,
    /// The `observe` statement.
    pub span: Span,
    pub points: Vec<Point>,
    /// The relative rounding error of `points`.
    pub epsilon: f64,
    pub values: Vec<f64>,
}

impl ProblemData {
    /// Reads the files of `problem`, whose paths are relative to `directory`.
    pub(super) fn read(problem: &Problem, directory: &Path) -> Result<Self> {
        let program = problem.program();
        let attach_span = |error: Error, span| {
            problem.diagnostic_error(span, error.to_string(), "the path is relative to the problem's file")
        };
        let mut splines = Vec::new();
        for input in &program.inputs {
            let spline = input.table.as_ref().map(|path| Spline::read(input, &directory.join(path), problem));
            splines.push(spline.transpose().map_err(|error| attach_span(error, input.span))?);
        }
        let mut observed = Vec::new();
        for observation in &program.observations {
            let path = directory.join(&observation.path);
            for component in program.fields[observation.field].components.clone() {
                let data = ObservationData::read(problem, component, observation.span, &path);
                observed.push(data.map_err(|error| attach_span(error, observation.span))?);
            }
        }
        Ok(Self { splines, observations: observed })
    }
}

impl ObservationData {
    fn read(problem: &Problem, component: usize, span: Span, path: &Path) -> Result<Self> {
        let mut names = problem.coordinates();
        let axis_count = names.len();
        let value_column = axis_count;
        names.push(problem.fields()[component]);
        let table = Table::read(path, &names, ColumnSelection::First(names.len()), problem.aliases())?;
        let mut points = Vec::new();
        let mut values = Vec::new();
        for row in 0..table.row_count() {
            // A row with an empty value is a measurement of another field.
            let value = table.cell(row, value_column);
            if !value.is_nan() {
                points.push(table.point(row, axis_count)?);
                values.push(value);
            }
        }
        Ok(Self { component, span, points, epsilon: table.get_coordinate_epsilon(axis_count), values })
    }
}
