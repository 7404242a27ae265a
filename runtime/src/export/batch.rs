//! Writes the fields of a [`Batch`].

use super::{Export, Format, TableColumn, npz};
use crate::error::{Error, Result};
use crate::model::Batch;
use crate::problem::{Points, Problem};

impl Export {
    /// Adds the tasks of `batch` that have a result, numbered from `first_index`. It was solved at `points`.
    pub fn append_batch(
        &mut self,
        problem: &Problem,
        first_index: usize,
        points: &Points,
        batch: &Batch,
    ) -> Result<()> {
        let Format::Table(table) = &mut self.format else {
            return Err(Error::Input("a batch is written as `.csv` or `.npz`".to_owned()));
        };
        let point_count = points.points.len();
        let fields = problem.fields();
        if batch.values.len() != batch.task_count() * point_count * fields.len() {
            return Err(Error::Input("this batch was solved at other points, or for another problem".to_owned()));
        }
        let indices: Vec<_> = (0..batch.task_count()).filter(|&index| batch.has_result(index)).collect();
        let task_column = indices.iter().flat_map(|index| std::iter::repeat_n(first_index + index, point_count));
        let mut columns = vec![TableColumn::from_integers("task", task_column)];
        for (axis, name) in problem.coordinates().into_iter().enumerate() {
            let coordinates: Vec<_> = points.points.iter().map(|point| point[axis]).collect();
            columns.push(TableColumn::from_reals(name, coordinates.repeat(indices.len())));
        }
        for (component, &name) in fields.iter().enumerate() {
            let mut values = Vec::with_capacity(indices.len() * point_count);
            for &index in &indices {
                values.extend(batch.get_values(index).iter().skip(component).step_by(fields.len()));
            }
            columns.push(TableColumn::from_reals(name, values));
        }
        if table.is_archive() {
            columns.iter_mut().for_each(|column| column.name = npz::escape_array_name(&column.name));
        }
        self.task_count += indices.len();
        if indices.is_empty() { Ok(()) } else { table.append(&columns) }
    }
}
