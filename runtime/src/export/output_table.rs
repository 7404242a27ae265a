//! The table of a sweep's outputs, with a row per task.

use std::path::Path;

use super::table_writer::{TableColumn, TableWriter};
use crate::error::{Error, Result};
use crate::problem::Problem;

/// The rows are written once they hold this many values.
const MAX_BUFFERED_VALUE_COUNT: usize = 1 << 16;

/// One task's row of an [`OutputTable`].
#[derive(Clone, Copy)]
pub struct OutputRow<'a> {
    pub task_index: usize,
    pub params: &'a [f64],
    /// Values that are missing here or in `gradients` are written as NaN.
    pub outputs: &'a [f64],
    /// As [`Solution::gradients`](crate::Solution::gradients) gives them.
    pub gradients: &'a [f64],
    pub error_estimate: f64,
    pub is_converged: bool,
}

/// A `.csv` or `.npz` file with the columns `task`, the params, the outputs, any derivatives `d(OUTPUT)/d(PARAM)`,
/// `error_estimate` and `converged`. An existing file is unchanged until [`OutputTable::finish`].
pub struct OutputTable {
    writer: TableWriter,
    columns: Vec<TableColumn>,
    output_count: usize,
    gradient_count: usize,
}

impl OutputTable {
    pub fn new(path: impl AsRef<Path>, problem: &Problem, has_gradients: bool) -> Result<Self> {
        let params = problem.params();
        let outputs = problem.outputs();
        let mut names: Vec<_> = params.iter().chain(&outputs).map(|&name| name.to_owned()).collect();
        if let Some(name) = params.iter().find(|name| ["task", "error_estimate", "converged"].contains(name)) {
            return Err(Error::Input(format!("the table of outputs has a column `{name}`; rename that param")));
        }
        for output in outputs.iter().filter(|_| has_gradients) {
            names.extend(params.iter().map(|param| format!("d({output})/d({param})")));
        }
        let gradient_count = names.len() - params.len() - outputs.len();
        let mut columns = vec![TableColumn::from_integers("task", [])];
        columns.extend(names.into_iter().map(|name| TableColumn::from_reals(name, Vec::new())));
        columns.push(TableColumn::from_reals("error_estimate", Vec::new()));
        columns.push(TableColumn::from_integers("converged", []));
        Ok(Self { writer: TableWriter::new(path)?, columns, output_count: outputs.len(), gradient_count })
    }

    pub fn append(&mut self, row: OutputRow) -> Result<()> {
        fn pad(values: &[f64], length: usize) -> impl Iterator<Item = f64> {
            values.iter().copied().chain(std::iter::repeat(f64::NAN)).take(length)
        }
        let values = std::iter::once(row.task_index as f64)
            .chain(row.params.iter().copied())
            .chain(pad(row.outputs, self.output_count))
            .chain(pad(row.gradients, self.gradient_count))
            .chain([row.error_estimate, row.is_converged.into()]);
        self.columns.iter_mut().zip(values).for_each(|(column, value)| column.values.push(value));
        if self.columns[0].values.len() * self.columns.len() >= MAX_BUFFERED_VALUE_COUNT {
            self.write_rows()?;
        }
        Ok(())
    }

    fn write_rows(&mut self) -> Result<()> {
        if !self.columns[0].values.is_empty() {
            self.writer.append(&self.columns)?;
        }
        self.columns.iter_mut().for_each(|column| column.values.clear());
        Ok(())
    }

    /// Replaces the file by the rows so far. If there are none, an existing file is unchanged.
    pub fn finish(mut self) -> Result<()> {
        self.write_rows()?;
        self.writer.finish()
    }
}
