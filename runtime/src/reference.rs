//! Tables of field values: references to compare a solution with, and labels for training.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;

use crate::error::{Error, Result};
use crate::metrics::FieldErrors;
use crate::problem::{Points, Task, check_point_in_domain};
use crate::solver::Solution;
use crate::table::{ColumnSelection, Table};

/// The relative difference up to which a table's param equals a task's. Data files often store only seven digits.
const PARAM_TOLERANCE: f64 = 1e-6;

/// Known values of the fields, for one task.
#[derive(Clone)]
pub struct Reference {
    pub(crate) points: Points,
    /// Every component at each point, with NaN for a missing value.
    pub(crate) values: Vec<f64>,
}

/// The error of one field of a solution against a reference.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Deviation {
    pub field: String,
    /// The L2 error at the reference's points, relative to the reference's norm.
    pub relative: f64,
    /// The maximum absolute error at those points.
    pub largest: f64,
}

/// A table with columns for the coordinates, the components, the params and the task index, in that order. The
/// coordinates and at least one component are present.
struct ReferenceTable<'a> {
    table: Table,
    path: &'a Path,
    axis_count: usize,
    component_columns: Range<usize>,
    param_columns: Range<usize>,
    task_column: usize,
}

impl<'a> ReferenceTable<'a> {
    fn read(path: &'a Path, task: &Task, expects_multiple_tasks: bool) -> Result<Self> {
        let problem = &task.problem;
        let axis_count = task.program().axes.len();
        let component_columns = axis_count..axis_count + task.program().components.len();
        let names = [problem.coordinates(), problem.fields(), problem.params(), vec!["task"]].concat();
        let task_column = names.len() - 1;
        let param_columns = component_columns.end..task_column;
        let table = Table::read(path, &names, ColumnSelection::First(axis_count), problem.aliases())?;
        table.require_any_column(component_columns.clone())?;
        let file = Self { table, path, axis_count, component_columns, param_columns, task_column };
        file.check_tasks_are_identified(&names, expects_multiple_tasks)?;
        Ok(file)
    }

    /// Fails if a param's column is missing and the rows appear to belong to several tasks, which would be merged.
    fn check_tasks_are_identified(&self, names: &[&str], expects_multiple_tasks: bool) -> Result<()> {
        let table = &self.table;
        if table.has_column(self.task_column) {
            return Ok(());
        }
        let Some(missing_column) = self.param_columns.clone().find(|&column| !table.has_column(column)) else {
            return Ok(());
        };
        let mut row_count = 0;
        let mut distinct_keys = HashSet::<Vec<u64>>::new();
        for row in (0..table.row_count()).filter(|&row| !table.cell(row, self.component_columns.start).is_nan()) {
            let key_columns = (0..self.axis_count).chain(self.param_columns.clone());
            distinct_keys.insert(key_columns.map(|column| table.cell(row, column).to_bits()).collect());
            row_count += 1;
        }
        let has_repeated_points = (1..=row_count / 2).contains(&distinct_keys.len());
        let flags = table.suggest_map_flags(self.param_columns.clone());
        if has_repeated_points || expects_multiple_tasks && !flags.is_empty() {
            return Err(Error::Input(format!(
                "`{}` needs a column `{}`, or `task`, to say whose each row is{flags}",
                self.path.display(),
                names[missing_column]
            )));
        }
        Ok(())
    }

    fn has_param_column(&self) -> bool {
        self.param_columns.clone().any(|column| self.table.has_column(column))
    }

    /// Groups the row indices by the column `task`, whose values must be below `task_count`.
    fn group_rows_by_task_index(&self, task_count: usize) -> Result<Vec<Vec<usize>>> {
        let mut rows_by_task = vec![Vec::new(); task_count];
        for row in 0..self.table.row_count() {
            let index = self.table.number(row, self.task_column)?;
            if index.fract() != 0.0 || !(0.0..task_count as f64).contains(&index) {
                let message =
                    format!("there is no task {index} among {task_count}, counted from 0; list them with `--tasks`");
                return Err(self.table.row_error(row, &message));
            }
            rows_by_task[index as usize].push(row);
        }
        Ok(rows_by_task)
    }

    /// Finds the rows whose params equal `params`. An empty cell is NaN, and matches any value.
    fn find_rows_with_params(&self, params: &[f64]) -> Vec<usize> {
        let differs = |row| {
            let mut pairs = self.param_columns.clone().zip(params);
            pairs.any(|(column, param)| (self.table.cell(row, column) - param).abs() > PARAM_TOLERANCE * param.abs())
        };
        (0..self.table.row_count()).filter(|&row| !differs(row)).collect()
    }

    /// Groups the row indices by the bit patterns of their params. A missing column takes its value from `defaults`.
    fn group_rows_by_params(&self, defaults: &[f64]) -> Result<BTreeMap<Vec<u64>, Vec<usize>>> {
        let mut rows_by_params = BTreeMap::<_, Vec<_>>::new();
        for row in 0..self.table.row_count() {
            let mut key = Vec::new();
            for (column, &default) in self.param_columns.clone().zip(defaults) {
                let value = if self.table.has_column(column) { self.table.number(row, column)? } else { default };
                key.push(value.to_bits());
            }
            rows_by_params.entry(key).or_default().push(row);
        }
        Ok(rows_by_params)
    }

    /// Builds the reference of `task` from `rows`, skipping those in which every component is empty.
    fn build_reference(&self, rows: &[usize], task: &Task) -> Result<Reference> {
        let domain = task.domain()?;
        let epsilon = self.table.get_coordinate_epsilon(self.axis_count);
        let mut points = Vec::new();
        let mut values = Vec::new();
        for &row in rows {
            let row_values = self.component_columns.clone().map(|column| self.table.cell(row, column));
            if row_values.clone().all(f64::is_nan) {
                continue;
            }
            let point = self.table.point(row, self.axis_count)?;
            if let Some(message) = check_point_in_domain(&domain, point, epsilon) {
                return Err(self.table.row_error(row, &message));
            }
            points.push(point);
            values.extend(row_values);
        }
        if points.is_empty() {
            let message = format!("`{}` has no values for the task {}", self.path.display(), task.format_params());
            return Err(Error::Input(message));
        }
        Ok(Reference { points: Points::new_unchecked(points, self.axis_count).with_epsilon(epsilon), values })
    }
}

impl Reference {
    /// Reads one reference for each of `tasks`. Rows are assigned to tasks by the column `task`, or else by the columns
    /// of the params. If the table has neither, every task gets every row.
    pub fn read(path: impl AsRef<Path>, tasks: &[Task]) -> Result<Vec<Self>> {
        let Some(first_task) = tasks.first() else { return Ok(Vec::new()) };
        let file = ReferenceTable::read(path.as_ref(), first_task, tasks.len() > 1)?;
        let rows_by_task = if file.table.has_column(file.task_column) {
            file.group_rows_by_task_index(tasks.len())?
        } else {
            tasks.iter().map(|task| file.find_rows_with_params(&task.params)).collect()
        };
        tasks.iter().zip(rows_by_task).map(|(task, rows)| file.build_reference(&rows, task)).collect()
    }

    /// The error of each field that the reference has. It is infinite if `solution` is undefined at one of the points,
    /// as it is beyond the time that a failed solve reached.
    pub fn deviations(&self, solution: &Solution) -> Result<Vec<Deviation>> {
        let program = solution.task.program();
        let values = solution.values(&self.points)?;
        let value_pairs = |component: usize| {
            let pairs = values.iter().zip(&self.values).skip(component).step_by(program.components.len());
            pairs.filter(|(_, expected)| !expected.is_nan())
        };
        let sum_squares = |component| {
            let mut squared_error = 0.0;
            let mut squared_norm = 0.0;
            for (actual, expected) in value_pairs(component) {
                squared_error += (actual - expected).powi(2);
                squared_norm += expected * expected;
            }
            [squared_error, squared_norm]
        };
        let field_errors = FieldErrors::from_fields(program.fields.iter(), sum_squares);
        let mut deviations = Vec::new();
        for (field, relative) in program.fields.iter().zip(field_errors.relative_errors()) {
            let pairs = field.components.clone().flat_map(value_pairs);
            let errors =
                pairs.map(|(actual, expected)| if actual.is_nan() { f64::INFINITY } else { (actual - expected).abs() });
            if let Some(largest) = errors.reduce(f64::max) {
                deviations.push(Deviation { field: field.name.clone(), relative, largest });
            }
        }
        Ok(deviations)
    }
}

impl Task {
    /// Returns tasks labelled with the values in a table, for training. With `listed` tasks, each gets its rows as in
    /// [`Reference::read`]. With `None`, each distinct combination of values in the columns of the params is a task.
    pub fn labelled_by(&self, path: impl AsRef<Path>, listed: Option<&[Task]>) -> Result<Vec<Task>> {
        let path = path.as_ref();
        let file = ReferenceTable::read(path, self, listed.is_none())?;
        let has_task_column = file.table.has_column(file.task_column);
        let mut labelled_tasks = Vec::new();
        if let Some(tasks) = listed {
            if tasks.len() > 1 && !has_task_column && !file.has_param_column() {
                return Err(Error::Input(format!(
                    "`{}` needs a column `task`, or the params, to say whose each row is",
                    path.display()
                )));
            }
            for (task, reference) in tasks.iter().zip(Reference::read(path, tasks)?) {
                labelled_tasks.push(task.clone().with_labels(&reference.points, reference.values)?);
            }
            return Ok(labelled_tasks);
        }
        if has_task_column && !file.has_param_column() {
            // With no params the table describes a single task, so any index other than 0 is an error.
            file.group_rows_by_task_index(1)?;
        }
        for (param_bits, rows) in file.group_rows_by_params(&self.params)? {
            let task = Task { params: param_bits.into_iter().map(f64::from_bits).collect(), ..self.clone() };
            let reference = file.build_reference(&rows, &task)?;
            labelled_tasks.push(task.with_labels(&reference.points, reference.values)?);
        }
        Ok(labelled_tasks)
    }
}
