//! The tasks of a sweep, which differ only in their params and are built on demand.

use std::ops::Range;
use std::path::Path;

use rand::RngExt;

use super::task::{Pde, Task};
use crate::error::{Error, Result};
use crate::random::RandomStream;
use crate::table::{ColumnSelection, Table};

/// A list of tasks that takes no memory per task, beyond the numbers of a table.
pub struct TaskList {
    base: Task,
    task_count: usize,
    /// The indices of the params that differ from those of `base`.
    varying_params: Vec<usize>,
    source: ParamSource,
}

enum ParamSource {
    /// `[tasks, varying params]`.
    Listed(Vec<f64>),
    Sampled {
        seed: u64,
    },
}

impl TaskList {
    /// The one task `pde`.
    pub fn single(pde: &impl Pde) -> Self {
        Self { base: pde.task(), task_count: 1, varying_params: Vec::new(), source: ParamSource::Listed(Vec::new()) }
    }

    /// One task per row of a table with a column per param. Params with no column keep their values in `pde`.
    pub fn read(pde: &impl Pde, path: impl AsRef<Path>) -> Result<Self> {
        let base = pde.task();
        let names = base.problem.params();
        if names.is_empty() {
            return Err(Error::Input("the problem has no params for a table of tasks to set".to_owned()));
        }
        let table = Table::read(path.as_ref(), &names, ColumnSelection::Any, base.problem.aliases())?;
        let varying_params: Vec<_> = (0..names.len()).filter(|&column| table.has_column(column)).collect();
        let mut values = Vec::with_capacity(table.row_count() * varying_params.len());
        for row in 0..table.row_count() {
            for &column in &varying_params {
                values.push(table.number(row, column)?);
            }
        }
        Ok(Self { task_count: table.row_count(), varying_params, source: ParamSource::Listed(values), base })
    }

    /// `task_count` independent draws from the params' ranges: uniform, uniform in the logarithm, or from a set.
    ///
    /// Params with no range, and those named in `fixed_names`, keep their values in `pde`. A task depends only on `seed`
    /// and its index, so a longer list starts with a shorter one.
    pub fn sample(pde: &impl Pde, task_count: usize, seed: u64, fixed_names: &[&str]) -> Result<Self> {
        let base = pde.task();
        let params = &base.program().params;
        let is_fixed = |name: &str| fixed_names.iter().any(|fixed| raphson_dsl::normalise(fixed) == name);
        let is_varying = |&index: &usize| params[index].range.is_some() && !is_fixed(&params[index].name);
        let varying_params: Vec<_> = (0..params.len()).filter(is_varying).collect();
        if varying_params.is_empty() {
            let repair = "give one a range, as in `param g = 0.01 in [0.001, 0.05]`, and do not set it";
            return Err(Error::Input(format!("the problem has no param to sample; {repair}")));
        }
        Ok(Self { base, task_count, varying_params, source: ParamSource::Sampled { seed } })
    }

    pub fn task_count(&self) -> usize {
        self.task_count
    }

    /// The tasks with these indices, as far as the list has them.
    pub fn iter_range(&self, indices: Range<usize>) -> impl Iterator<Item = Task> {
        const WORDS_PER_DRAW: u128 = 2;
        let params = &self.base.program().params;
        let seed = if let ParamSource::Sampled { seed } = self.source { seed } else { 0 };
        let mut rng = RandomStream::Sweep.create_rng(seed);
        rng.set_word_pos(WORDS_PER_DRAW * indices.start as u128 * params.len() as u128);
        (indices.start..indices.end.min(self.task_count)).map(move |index| {
            let mut task = self.base.clone();
            match &self.source {
                ParamSource::Listed(values) => {
                    for (&param, &value) in self.varying_params.iter().zip(&values[index * self.varying_params.len()..])
                    {
                        task.params[param] = value;
                    }
                }
                // Every param takes a draw, so that fixing one does not change the others.
                ParamSource::Sampled { .. } => {
                    for (param, declaration) in params.iter().enumerate() {
                        let fraction: f64 = rng.random();
                        if let Some(range) = declaration.range.as_ref().filter(|_| self.varying_params.contains(&param))
                        {
                            task.params[param] = range.at(fraction);
                        }
                    }
                }
            }
            task
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Task> {
        self.iter_range(0..self.task_count)
    }
}
