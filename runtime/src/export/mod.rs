//! Writes solutions as CSV, npz or vtu files.

mod batch;
mod npz;
mod output_table;
mod paraview;
mod table_writer;
mod vtu;

use std::path::Path;

pub use output_table::{OutputRow, OutputTable};
use paraview::ParaviewFiles;
pub use table_writer::{TableColumn, TableWriter};

use crate::error::{Error, Result};
use crate::fs::extension;
use crate::problem::Points;
use crate::solver::{Quantities, Solution};

/// The number of values in the rows that are evaluated at once, which bounds the memory that a table needs.
const CHUNK_VALUE_COUNT: usize = 1 << 20;

/// The data to export: quantities of one or more solutions of a problem, at a set of points.
#[derive(Clone, Copy)]
pub struct Results<'a> {
    /// Each solution with its task index, or with `None` if the output needs no column `task`.
    pub solutions: &'a [(Option<usize>, &'a Solution)],
    pub quantities: &'a Quantities,
    /// `None` selects each solution's regular grid.
    pub points: Option<&'a Points>,
}

impl Results<'_> {
    fn resolve_points(&self, solution: &Solution) -> Result<Points> {
        self.quantities.check_solution(solution)?;
        match self.points {
            Some(points) => points.check(&solution.task).map(|()| points.clone()),
            None => Points::grid(&solution.task),
        }
    }

    /// Calls `visit` with consecutive rows of the table: the task index, the coordinates and the quantities.
    fn for_each_chunk(&self, mut visit: impl FnMut(Vec<TableColumn>) -> Result<()>) -> Result<()> {
        let names = self.quantities.names();
        for &(task_index, solution) in self.solutions {
            let points = self.resolve_points(solution)?.points;
            let coordinate_names = solution.task.problem.coordinates();
            let chunk_size = CHUNK_VALUE_COUNT.div_ceil(coordinate_names.len() + names.len());
            // With no points there is still a header.
            for chunk in points.chunks(chunk_size).chain(points.is_empty().then_some(&points[..])) {
                let mut columns = Vec::new();
                columns.extend(task_index.map(|index| TableColumn::from_integers("task", vec![index; chunk.len()])));
                for (axis, &name) in coordinate_names.iter().enumerate() {
                    columns.push(TableColumn::from_reals(name, chunk.iter().map(|point| point[axis]).collect()));
                }
                for (name, values) in names.iter().zip(self.quantities.evaluate_columns(solution, chunk)) {
                    columns.push(TableColumn::from_reals(name, values));
                }
                visit(columns)?;
            }
        }
        Ok(())
    }

    /// Writes CSV with a header, at full precision.
    pub fn write_csv(&self, writer: &mut dyn std::io::Write) -> Result<()> {
        let mut needs_header = true;
        self.for_each_chunk(|columns| {
            table_writer::write_csv_rows(writer, &columns, std::mem::take(&mut needs_header))
                .map_err(|cause| Error::Failed(format!("cannot write the table: {cause}")))
        })
    }
}

/// A file of results, in the format that its extension names: `.csv`, `.npz` or `.vtu`. With no extension it is CSV.
///
/// Create it before solving, so that an unwritable path is reported immediately. Then call [`Export::write`], or else
/// [`Export::append`] as tasks finish and [`Export::finish`] at the end. Until then an existing file is unchanged.
pub struct Export {
    format: Format,
    task_count: usize,
}

enum Format {
    Table(TableWriter),
    Paraview(ParaviewFiles),
}

impl Export {
    /// Checks that `path` is writable, and that its format can hold `task_count` tasks.
    pub fn new(path: impl AsRef<Path>, task_count: usize) -> Result<Self> {
        let path = path.as_ref();
        let reject = |reason| Err(Error::Input(format!("cannot write `{}`: {reason}", path.display())));
        let format = match extension(path).as_str() {
            "" | "csv" | "npz" => Format::Table(TableWriter::new(path)?),
            "vtu" if task_count > 1 => return reject("a vtu file holds one task; write `.csv` or `.npz`"),
            "vtu" => Format::Paraview(ParaviewFiles::new(path)?),
            "png" | "svg" => return reject("a picture is made by `--plot`"),
            _ => return reject("results are `.csv`, `.npz` or `.vtu`"),
        };
        Ok(Self { format, task_count: 0 })
    }

    /// CSV on standard output.
    pub fn to_standard_output() -> Result<Self> {
        Ok(Self { format: Format::Table(TableWriter::to_standard_output()?), task_count: 0 })
    }

    /// The number of tasks that have been appended.
    pub fn task_count(&self) -> usize {
        self.task_count
    }

    /// Adds the tasks of `results`, whose solutions can then be dropped. Memory does not grow with the task count.
    pub fn append(&mut self, results: &Results) -> Result<()> {
        match (&mut self.format, results.solutions) {
            (_, []) => {}
            (Format::Table(table), _) => results.for_each_chunk(|mut columns| {
                if table.is_archive() {
                    columns.iter_mut().for_each(|column| column.name = npz::escape_array_name(&column.name));
                }
                table.append(&columns)
            })?,
            (Format::Paraview(files), [(_, solution)]) if self.task_count == 0 => {
                files.write(solution, results.quantities, &results.resolve_points(solution)?)?;
            }
            (Format::Paraview(_), _) => return Err(Error::Input("a vtu file holds one task".to_owned())),
        }
        self.task_count += results.solutions.len();
        Ok(())
    }

    /// Replaces the file by the tasks so far. If there are none, an existing file is unchanged.
    pub fn finish(self) -> Result<()> {
        match self.format {
            _ if self.task_count == 0 => Ok(()),
            Format::Table(table) => table.finish(),
            Format::Paraview(files) => files.commit(),
        }
    }

    /// [`Export::append`], then [`Export::finish`].
    pub fn write(mut self, results: &Results) -> Result<()> {
        self.append(results)?;
        self.finish()
    }
}
